//! Writes objects directly to the lab's etcd, which is several times faster than creating them
//! through the API server. The API server caches, lists and watches them normally, but they bypass
//! admission.

use base64::prelude::*;
use rayon::prelude::*;

use keymount_harness::*;

/// etcd's limit of operations per transaction.
const MAX_TRANSACTION_OPERATIONS: usize = 128;

/// Stores one copy of `object` for each index, with the metadata that `build_metadata` returns, and
/// waits until the API server serves it. `collection` is a URL path, such as
/// `apis/apps/v1/deployments`.
pub fn put_objects(
    collection: &str,
    object: &Value,
    indexes: std::ops::Range<usize>,
    build_metadata: impl Fn(usize) -> Value + Sync,
) {
    let (group, plural) = collection.rsplit_once('/').unwrap();
    let prefix = group
        .split('/')
        .find(|part| part.contains('.'))
        .map_or(plural.into(), |group| format!("{group}/{plural}"));
    let shared = json!({"name": null, "namespace": null, "uid": null, "labels": null, "creationTimestamp": "2025-01-01T00:00:00Z"});
    let mut object = merge_json(object.clone(), json!({"metadata": shared}));
    let metadata = object.as_object_mut().unwrap().remove("metadata").unwrap();
    // The remainder of the object is identical in each copy, so it is encoded once.
    let tail = BASE64_STANDARD.encode(format!(
        "{},{}",
        &metadata.to_string()[1..],
        &object.to_string()[1..]
    ));
    let version = generate_random_hex();
    let operation = |index| {
        let own_metadata = merge_json(
            build_metadata(index),
            json!({"uid": format!("{plural}-{index}"), "labels": {"version": version}}),
        );
        let key = format!(
            "/registry/{prefix}/{}/{}",
            get_string(&own_metadata["namespace"]),
            get_string(&own_metadata["name"])
        );
        let head = format!(
            "{{\"metadata\":{},",
            own_metadata.to_string().strip_suffix('}').unwrap()
        );
        let head = BASE64_STANDARD.encode(format!("{}{head}", " ".repeat(head.len() * 2 % 3)));
        format!(
            r#"{{"requestPut":{{"key":"{}","value":"{head}{tail}"}}}}"#,
            BASE64_STANDARD.encode(key)
        )
    };
    for part in Vec::from_iter(indexes).chunks(40 * MAX_TRANSACTION_OPERATIONS) {
        part.par_chunks(MAX_TRANSACTION_OPERATIONS)
            .for_each(|batch| {
                let body = format!(
                    "{{\"success\":[{}]}}",
                    Vec::from_iter(batch.iter().copied().map(operation)).join(",")
                );
                let HttpResponse {
                    status,
                    body: response_body,
                } = send_request(
                    HTTP_CLIENT
                        .post("http://127.0.0.1:2379/v3/kv/txn")
                        .body(body),
                );
                assert_eq!(status, 200, "{response_body}");
            });
        let last = build_metadata(part[part.len() - 1]);
        let url = format!(
            "/{group}/namespaces/{}/{plural}/{}?resourceVersion=0",
            get_string(&last["namespace"]),
            get_string(&last["name"])
        );
        wait_until("the API server has caught up", || {
            call_api("GET", &url, Value::Null)["metadata"]["labels"]["version"] == *version
        });
    }
}
