//! A real PostgreSQL server behind Vault's database secrets engine.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::json;
use tempfile::TempDir;

use crate::command::{CommandError, try_run_command};
use crate::lab::{HOST, find_free_port, generate_random_hex};
use crate::test_fixture::TestFixture;

/// A PostgreSQL server that is stopped on drop.
pub struct PostgresServer {
    /// The TCP port on [`HOST`].
    pub port: u16,
    /// The mount path of the database engine in Vault.
    pub mount: String,
    directory: TempDir,
}

fn run_as_postgres(arguments: &[&str]) -> Result<Vec<u8>, CommandError> {
    let mut command = vec![
        "setpriv",
        "--reuid=postgres",
        "--regid=postgres",
        "--clear-groups",
        "env",
        "-C",
        "/",
    ];
    command.extend(arguments);
    try_run_command(&command, "")
}

impl PostgresServer {
    /// Starts a server, and mounts a database engine for it at `<fixture name>-db`.
    ///
    /// The engine has the connection `main`, and the role `app` with this `ttl` and `max_ttl`.
    pub fn start(fixture: &TestFixture, ttl: &str, max_ttl: &str) -> Self {
        let server = Self {
            port: find_free_port(),
            mount: fixture.enable_engine("db", json!({"type": "database"})),
            directory: tempfile::tempdir().unwrap(),
        };
        fs::set_permissions(server.directory.path(), fs::Permissions::from_mode(0o777)).unwrap();
        let data_directory = server.get_data_directory();
        run_as_postgres(&["initdb", "--no-sync", "-D", &data_directory]).unwrap();
        server.write_superuser_auth_method("trust");

        let log_path = format!("{data_directory}/log");
        let options = format!("-h {HOST} -p {} -k '' -c fsync=off", server.port);
        run_as_postgres(&[
            "pg_ctl",
            "start",
            "-w",
            "-D",
            &data_directory,
            "-l",
            &log_path,
            "-o",
            &options,
        ])
        .unwrap();
        server.configure_connection(fixture, "main");
        server.write_role(fixture, "app", ttl, max_ttl);
        server
    }

    /// Adds the connection `name` to the engine. Vault runs one statement at a time per connection.
    pub fn configure_connection(&self, fixture: &TestFixture, name: &str) {
        let url = format!(
            "postgresql://{{{{username}}}}:{{{{password}}}}@{HOST}:{}/postgres?sslmode=disable",
            self.port
        );
        let config = json!({
            "plugin_name": "postgresql-database-plugin",
            "allowed_roles": "*",
            "connection_url": url,
            "username": "postgres",
            "password": generate_random_hex(),
        });
        fixture
            .vault
            .write(&format!("{}/config/{name}", self.mount), config);
    }

    /// Creates or updates a role of the engine that issues login users.
    pub fn write_role(&self, fixture: &TestFixture, name: &str, ttl: &str, max_ttl: &str) {
        let statement =
            r#"CREATE ROLE "{{name}}" LOGIN PASSWORD '{{password}}' VALID UNTIL '{{expiration}}';"#;
        let role = json!({
            "db_name": "main",
            "creation_statements": statement,
            "default_ttl": ttl,
            "max_ttl": max_ttl,
        });
        fixture
            .vault
            .write(&format!("{}/roles/{name}", self.mount), role);
    }

    /// Builds the class entries for the files `username` and `password`, read from `path` in the
    /// engine.
    pub fn build_class_entries(&self, path: &str) -> String {
        let build_entry = |key| {
            format!(
                "- {{objectName: {key}, secretPath: {}/{path}, secretKey: {key}}}\n",
                self.mount
            )
        };
        ["username", "password"].map(build_entry).concat()
    }

    /// Runs `sql` with psql as `user`, and returns the trimmed output.
    pub fn run_query(&self, user: &str, password: &str, sql: &str) -> Result<String, CommandError> {
        let connection = format!(
            "host={HOST} port={} dbname=postgres user={user} password='{password}'",
            self.port
        );
        let stdout = try_run_command(&["psql", "-XAtc", sql, &connection], "")?;
        Ok(String::from_utf8(stdout).unwrap().trim().to_owned())
    }

    /// Returns whether `user` can log in with `password`.
    pub fn accepts_login(&self, user: &str, password: &str) -> bool {
        self.run_query(user, password, "select 1").is_ok()
    }

    /// Returns whether the database role `user` exists.
    pub fn has_user(&self, user: &str) -> bool {
        let sql = format!("select count(*) from pg_roles where rolname = '{user}'");
        self.run_query("postgres", "", &sql).unwrap() == "1"
    }

    /// Restarts the server so that it rejects, or again accepts, Vault's connections.
    pub fn set_vault_rejected(&self, is_rejected: bool) {
        self.write_superuser_auth_method(if is_rejected { "reject" } else { "trust" });
        let data_directory = self.get_data_directory();
        let log_path = format!("{data_directory}/log");
        run_as_postgres(&[
            "pg_ctl",
            "restart",
            "-w",
            "-m",
            "fast",
            "-D",
            &data_directory,
            "-l",
            &log_path,
        ])
        .unwrap();
    }

    /// Writes `pg_hba.conf`. Vault connects as the superuser, and all other users need a password.
    fn write_superuser_auth_method(&self, method: &str) {
        let rules = format!("host all postgres all {method}\nhost all all all scram-sha-256\n");
        fs::write(format!("{}/pg_hba.conf", self.get_data_directory()), rules).unwrap();
    }

    fn get_data_directory(&self) -> String {
        format!("{}/data", self.directory.path().display())
    }
}

impl Drop for PostgresServer {
    fn drop(&mut self) {
        let _ = run_as_postgres(&[
            "pg_ctl",
            "stop",
            "-m",
            "immediate",
            "-D",
            &self.get_data_directory(),
        ]);
    }
}
