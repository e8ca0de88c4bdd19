//! Tests of secret detection in text.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::*;

fn generate_token(seed: u64, length: usize) -> String {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..length).map(|_| rng.alphanumeric()).collect()
}

fn generate_hex(length: usize) -> String {
    let mut rng = fastrand::Rng::with_seed(3);
    (0..length).map(|_| rng.digit(16)).collect()
}

fn find_secrets<'a>(name: &str, value: &'a str) -> Vec<&'a str> {
    scan_value(name, value)
        .into_iter()
        .map(|detection| &value[detection.range])
        .collect()
}

/// Asserts that `secret` is the only detection in each `(name, text)`, where it replaces `§`.
#[track_caller]
fn assert_detects_secret(secret: &str, cases: &[(&str, &str)]) {
    for (name, text) in cases {
        let text = text.replace('§', secret);
        assert_eq!(find_secrets(name, &text), [secret], "{name}: {text:?}");
    }
}

#[track_caller]
fn assert_no_detections(cases: &[(&str, &str)]) {
    for (name, text) in cases {
        assert_eq!(scan_value(name, text), [], "{name}: {text:?}");
    }
}

#[test]
fn detects_weak_value_under_secret_name() {
    let names = "POSTGRES_PASSWORD mysql.password dbPassword SMTP_PASS WEBPASSWORD DB_PWD passWord \
        JWT_SECRET clientSecret API_KEY apikey SECRET_KEY_BASE AWS_SECRET_ACCESS_KEY AUTH_TOKEN \
        VAULT_DEV_ROOT_TOKEN_ID RABBITMQ_ERLANG_COOKIE password.txt DB_PASSWORD_PROD Db__Password \
        PASSWORD_ADMIN SECRET";
    for value in [
        "changeme",
        "admin123",
        "123456",
        "Strong(!)Password7",
        "Summer(2024)",
        "$uperSecret1",
        "%Zq7hunter%",
        "My Dog 2019!",
    ] {
        assert_detects_secret(
            value,
            &Vec::from_iter(names.split_whitespace().map(|name| (name, "§"))),
        );
    }
    assert_detects_secret(
        &generate_token(2, 44),
        &[
            ("a.yaml", "api_keys:\n- §\n"),
            ("a.json", r#"{"tokens": ["§"]}"#),
            ("node.key", r#"{"data":{"bytes":"§"}}"#),
        ],
    );
    assert_detects_secret(
        &generate_hex(64),
        &[
            ("nodekey", "§\n"),
            ("NODE_KEY", "§"),
            ("key", "§"),
            ("jwt.hex", "§"),
            ("HASH_SALT", "§"),
        ],
    );
}

#[test]
fn generated_password_is_not_classified_as_reference() {
    let mut rng = fastrand::Rng::with_seed(8);
    let alphabet: Vec<_> = ('a'..='z')
        .chain('A'..='Z')
        .chain("0123456789!@#$%^&*()".chars())
        .collect();
    let passwords = (0..4000)
        .map(|_| String::from_iter((0..16).map(|_| alphabet[rng.usize(..alphabet.len())])));
    let missed: Vec<_> = passwords
        .filter(|password| scan_value("DB_PASSWORD", password).is_empty())
        .collect();
    // A few random passwords are well-formed references by coincidence.
    assert!(missed.len() < 10, "{missed:?}");
}

#[test]
fn ignores_secret_metadata_and_references() {
    let (random, hex) = (generate_token(1, 44), generate_hex(64));
    assert_no_detections(&[
        ("PRIV_KEY_PATH", "/tmp/.ssh/privatekey"),
        ("PASSWORD_FILE", "password"),
        ("DB_PASSWORD", "/run/secrets/db"),
        ("TOKEN_EXPIRY_SECONDS", "3600"),
        ("MAX_TOKEN", "4096"),
        ("REFRESH_TOKEN", "30m"),
        ("ALLOW_EMPTY_PASSWORD", "yes"),
        ("PASSWORD_MIN_LENGTH", "12345"),
        ("TLS_SECRET", "webhook"),
        ("DB_SECRET", "postgres-credentials"),
        ("SECRET_NAME", "password"),
        ("PASSWORD_SECRET_KEY", "password"),
        ("PUBLIC_KEY", &random),
        ("CACHE_KEY", &hex),
        ("GIT_COMMIT", &hex),
        ("PASSWORD_HASH", &hex),
        ("ADMIN_PASSWORD", &format!("$2a$10${random}")),
        ("BOOTNODE", &format!("enode://{hex}{hex}@10.0.0.1:30303")),
        ("PEER", &format!("/dns/node/tcp/30333/p2p/12D3KooW{random}")),
        ("TOPOLOGY_KEY", "kubernetes.io/hostname"),
        ("PASSWORD", ""),
        ("PASSWORD", "$(DB_PASSWORD)"),
        ("PASSWORD", "${DB_PASSWORD}"),
        ("PASSWORD", "$DB_PASSWORD"),
        ("PASSWORD", "vault:secret/db#password"),
        ("PASSWORD", "{{ .Values.password }}"),
        ("PASSWORD", "<your password>"),
        ("DB", "postgres://app:${vault:secret/db#password}@db/shop"),
        ("DB", "postgres://$(USER):$(PASSWORD)@db:5432/shop"),
        ("DB", "https://example.test:8443/people/a@example.test"),
        ("AUTH", "auth-service:8080"),
    ]);
}

#[test]
fn detects_credentials_in_uris_and_connection_strings() {
    assert_detects_secret(
        "hunter2",
        &[
            ("URI", "postgresql://app:§@db:5432/shop"),
            ("URI", "redis://:§@cache"),
            ("URI", "amqp://$(USER):§@queue"),
            ("URI", "jdbc:mysql://db/shop?user=app&password=§&ssl=true"),
            ("URI", "jdbc:oracle:thin:app/§@db:1521"),
            ("FLAGS", "--property basic.auth.user.info=app:§ --a b"),
            ("MONGO", "app:§@db:27017"),
            ("DSN", "app:§@tcp(db:3306)/shop"),
            ("Db", "Server=db;User Id=sa;Password=§;Encrypt=false"),
            ("Db", "host=db password=§ sslmode=disable"),
            (
                "JAVA_OPTS",
                "-Xmx1g -Djavax.net.ssl.keyStorePassword=§ -Da=b",
            ),
            (
                "JAAS",
                "PlainLoginModule required username=\"app\" password=\"§\";",
            ),
            ("NEO4J_AUTH", "neo4j/§"),
            ("BASIC_AUTH", "admin:§"),
        ],
    );
}

#[test]
fn detects_key_value_pairs_in_each_file_format() {
    assert_detects_secret(
        "hunter2",
        &[
            ("app.yaml", "db:\n  password: § # for now\n  user: app\n"),
            ("app.yaml", "db:\r\n  password: \"§\"\r\n"),
            ("app.yaml", "db: {user: app, password: §}\n"),
            ("app.yaml", "password: |\n  §\nuser: app\n"),
            ("app.yaml", "env:\n- name: DB_PASSWORD\n  value: §\n"),
            ("app.yaml", "a: b\npassword: ${DB_PASSWORD:§}\n"),
            ("app.json", "{\"user\":\"app\",\"apiKey\":\"§\"}"),
            ("flow.json", "{\"Truststore Password\": \"§\", \"a\": 1}"),
            ("app.yaml", "a: b\nexample.test/store.password: §\n"),
            ("app.toml", "[db]\npassword = \"\"\"§\"\"\"\n"),
            ("app.yaml", "db:\n  password:\n    §\n  user: app\n"),
            ("app.yaml", "a: b\npassword: !!str §\n"),
            ("app.json", "{\"password\":\n  \"§\"}"),
            ("site.xml", "<password>\n  §\n</password>"),
            (
                "nginx.conf",
                "a b;\nproxy_set_header Authorization \"Bearer §\";\n",
            ),
            ("OTLP_HEADERS", "Authorization=Bearer §,a=b"),
            ("userlist.txt", "\"app\" \"§\"\n"),
            ("app.properties", "a:b\ndb.password:§\n"),
            ("realm.json", "{\"secret\": \"§\",\n \"redirectUris\": []}"),
            ("run.sh", "set -e\nflags=\"-hdb -uadmin -p§\"\n"),
            ("realm.json", "{\"type\": \"password\",\n \"value\": \"§\"}"),
            ("app.properties", "a=b\nspring.datasource.password=§\n"),
            (".env", "A=b\nexport DB_PASS='§'\n"),
            ("app.ini", "[security]\nadmin_password = §\n"),
            ("app.toml", "[db]\ntoken = \"§\"\n"),
            ("site.xml", "<a>\n<password>§</password></a>"),
            (
                "site.xml",
                "<name>jdo.ConnectionPassword</name>\n  <value>§</value>",
            ),
            ("site.xml", "<user name=\"app\" password=\"§\"/>\n<a/>"),
            (
                "web.config",
                "<add key=\"SmtpPassword\" value=\"§\" />\n<a/>",
            ),
            ("redis.conf", "port 6379\nrequirepass §\n"),
            ("init.sql", "CREATE USER app WITH PASSWORD '§';\n"),
            ("init.sql", "CREATE USER app IDENTIFIED BY '§';\n"),
            ("config.php", "<?php\ndefine('DB_PASSWORD', '§');\n"),
            ("run.sh", "set -e\nPGPASSWORD=§ psql -h db\n"),
            ("run.sh", "set -e\nmysql -h db \\\n  -uroot -p§ shop\n"),
            ("run.sh", "set -e\ncurl -sS -u admin:§ http://a\n"),
        ],
    );
    assert_no_detections(&[
        ("redis.conf", "port 6379\n# requirepass foobared\n"),
        ("nginx.conf", "location / {\n  proxy_pass backend;\n}\n"),
        (
            "app.yaml",
            "password:\n  file: /a\nsecretName: db\nkey: password\n",
        ),
        (
            "app.py",
            "import a\npassword = secret\nconnect(password=word)\n",
        ),
        (
            "run.sh",
            "echo \"Password: missing\"\nif [ \"$PASSWORD\" == \"abcd\" ]; then mysql -p\"$PASSWORD\" -P 3306; fi\n",
        ),
        (
            "run.sh",
            "python - <<EOF\nimport a\npost({\"password\": word})\ntoken = other\nEOF\n",
        ),
        (
            "run.sh",
            "set -e\nmc alias set s3 https://s3.{{ A }}.test $(cat /a/user) $(cat /a/key)\n",
        ),
        ("htpasswd", "root:$2y$05$abc"),
        ("messages.properties", "a=b\nlogin.password=Password\n"),
        ("app.properties", "a=b\nerror.token=Invalid token\n"),
        ("nsswitch.conf", "passwd: files\ngroup: files\n"),
        (
            "en.json",
            "{\n\"forgotPassword\": \"Forgot your password?\"}",
        ),
    ]);
}

#[test]
fn detects_flag_values_in_command_arguments() {
    let scan_arguments = |arguments: &[&str]| {
        Vec::from_iter(
            scan_command(arguments)
                .into_iter()
                .map(|(index, detection)| (index, arguments[index][detection.range].to_owned())),
        )
    };
    assert_eq!(
        scan_arguments(&["redis-server", "--requirepass", "hunter2"]),
        [(2, "hunter2".into())]
    );
    assert_eq!(
        scan_arguments(&["--port=1", "--api-key=hunter2"]),
        [(1, "hunter2".into())]
    );
    assert_eq!(
        scan_arguments(&["--password=it's;secret"]),
        [(0, "it's;secret".into())]
    );
    assert_eq!(
        scan_arguments(&["sh", "-c", "TOKEN=hunter2 run"]),
        [(2, "hunter2".into())]
    );
    assert_eq!(
        scan_arguments(&[
            "--password",
            "--verbose",
            "--token-file",
            "a",
            "--password=$(A)",
            "--tls-secret",
            "web"
        ]),
        []
    );
}

#[test]
fn detects_tokens_keys_and_mnemonics_by_format() {
    let encode_segment = |json: &str| BASE64_STANDARD.encode(json).replace('=', "");
    let key = rcgen::KeyPair::generate().unwrap();
    let word_list = bip39::Language::English.word_list();
    for secret in [
        format!("AK{}{}", "IA", generate_token(1, 16).to_uppercase()),
        format!("gh{}_{}", 'p', generate_token(2, 36)),
        format!("hv{}.{}", 's', generate_token(3, 24)),
        format!(
            "{}.{}.{}",
            encode_segment(r#"{"alg":"HS256"}"#),
            encode_segment(r#"{"sub":"a"}"#),
            generate_token(4, 43)
        ),
        BASE64_STANDARD.encode(key.serialize_pem()),
        Vec::from_iter((1..=12).map(|index| word_list[index * 97])).join(" "),
    ] {
        assert_detects_secret(&secret, &[("A", "§"), ("notes", "first\n# \"§\", é\n")]);
    }
    assert_eq!(scan_value("a", &key.serialize_pem()).len(), 1);
    let certificate = rcgen::CertificateParams::default()
        .self_signed(&key)
        .unwrap();
    assert_no_detections(&[
        ("tls.key", &certificate.pem()),
        ("API_KEY", &key.public_key_pem()),
    ]);
    assert_eq!(
        [
            scan_binary("a", &key.serialize_der()).is_some(),
            scan_binary("a", certificate.der()).is_some()
        ],
        [true, false]
    );
}

#[test]
fn description_omits_password_that_resembles_key_name() {
    for script in [
        "mysql -h db -u root \\\n  -pmysecretpassword shop\n",
        "run --password=--mysecretpassword shop1\n",
        "db.password=correct\\\nmysecret=horse77x\n",
        "db.password=\\\r\n  mysecret=horse77x\r\n",
        "password = correct\n  mysecret = horse77x\n",
        "password: |\n  correct\n  mysecret: horse77x\n",
    ] {
        let detections = scan_value("run.sh", script);
        assert!(
            !detections.is_empty()
                && detections
                    .iter()
                    .all(|detection| !detection.description.contains("mysecret")),
            "{detections:?}"
        );
    }
    let siblings = scan_value("a.yaml", "- password: correct\n  mysecret: horse77x\n");
    assert_eq!(siblings[1].description, "a secret at mysecret");
}

#[test]
fn detections_are_in_bounds_and_disjoint_for_random_input() {
    let fragments = [
        "password",
        "token",
        "=",
        ":",
        " ",
        "\n",
        "\r",
        "\"",
        "'",
        "\\",
        "é",
        "<",
        ">",
        "</",
        "{",
        "}",
        "${",
        "$(",
        "://",
        "@",
        "abcd1",
        "name",
        "value",
        "mysql ",
        "-p",
        "--",
        "|",
        "-----BEGIN",
        "eyJ",
        ":AA",
        "@tcp(",
        "&",
        ",",
        "#",
        "auth",
    ];
    let mut rng = fastrand::Rng::with_seed(5);
    for _ in 0..20_000 {
        let text: String = (0..rng.usize(..14))
            .map(|_| fragments[rng.usize(..fragments.len())])
            .collect();
        let detections = scan_value(fragments[rng.usize(..2)], &text);
        assert!(
            detections.iter().all(|detection| text
                .get(detection.range.clone())
                .is_some_and(|secret| !secret.is_empty())),
            "{text:?}"
        );
        assert!(
            detections
                .windows(2)
                .all(|pair| pair[0].range.end <= pair[1].range.start),
            "{text:?}"
        );
        let arguments: Vec<_> = text.split(',').collect();
        assert!(
            scan_command(&arguments)
                .into_iter()
                .all(|(index, detection)| arguments[index].get(detection.range).is_some()),
            "{text:?}"
        );
    }
}
