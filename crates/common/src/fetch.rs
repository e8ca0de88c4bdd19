//! Size-limited reads of HTTP responses from untrusted servers.

/// Reads the body of `response`. Returns `None` as soon as the body exceeds `max_bytes`.
pub async fn read_limited_body(
    response: &mut reqwest::Response,
    max_bytes: usize,
) -> reqwest::Result<Option<Vec<u8>>> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        if body.len() + chunk.len() > max_bytes {
            return Ok(None);
        }
        body.extend_from_slice(&chunk);
    }
    Ok(Some(body))
}
