//! Admits only the browser that opened the login link: no other site, port or local user.
//!
//! A browser sends the cookies of a host to all its ports. The session cookie is therefore scoped
//! to a random path prefix that contains every page. Another server on loopback would have to know
//! that prefix to receive the cookie.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::Router;
use axum::extract::{Request, State};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use http::header::{self, HeaderName};
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use ring::digest::{SHA256, digest};
use ring::rand::{SystemRandom, generate};
use tower::BoxError;

const COOKIE_PREFIX: &str = "keymount=";

const SECURITY_HEADERS: [(HeaderName, &str); 6] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
         form-action 'self'; base-uri 'self'; frame-ancestors 'none'",
    ),
    // With `no-referrer`, the dashboard's own forms would send no `Origin` header.
    (header::REFERRER_POLICY, "same-origin"),
    (header::CACHE_CONTROL, "no-store"),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (
        HeaderName::from_static("cross-origin-resource-policy"),
        "same-origin",
    ),
    (
        HeaderName::from_static("cross-origin-opener-policy"),
        "same-origin",
    ),
];

/// The single-use login link and the single session of one dashboard process.
pub(crate) struct SessionAuth {
    origin: String,
    login_path: String,
    is_login_link_used: AtomicBool,
    path_prefix: String,
    session_token: String,
}

#[derive(Debug, PartialEq, thiserror::Error)]
enum AuthError {
    #[error("This dashboard responds only at the address that `keymount dashboard` printed.")]
    HostMismatch,
    #[error("This request did not come from the dashboard's own pages.")]
    OriginMismatch,
    #[error("This link has been used. Run `keymount dashboard` again for a new one.")]
    LoginLinkUsed,
    #[error("Open the link that `keymount dashboard` printed, or run it again for a new one.")]
    MissingSession,
}

/// The credential with which a request was authenticated.
#[derive(Debug, PartialEq)]
enum AuthMethod {
    LoginLink,
    SessionCookie,
}

impl SessionAuth {
    /// Generates the tokens for a dashboard that listens on `address`.
    pub(crate) fn new(address: SocketAddr) -> Result<Self, BoxError> {
        let base_url = url::Url::parse(&format!("http://{address}"))?;
        Ok(Self {
            origin: base_url.origin().ascii_serialization(),
            login_path: format!("/open/{}", generate_token()?),
            is_login_link_used: AtomicBool::new(false),
            path_prefix: format!("/{}", generate_token()?),
            session_token: generate_token()?,
        })
    }

    pub(crate) fn format_login_url(&self) -> String {
        format!("{}{}", self.origin, self.login_path)
    }

    pub(crate) fn path_prefix(&self) -> &str {
        &self.path_prefix
    }

    /// Nests `pages` under the path prefix, and requires authentication for every request.
    pub(crate) fn protect_router(self, pages: Router) -> Router {
        Router::new()
            .nest_service(&self.path_prefix, pages)
            .layer(middleware::from_fn_with_state(
                Arc::new(self),
                require_session,
            ))
    }

    fn authenticate_request<B>(&self, request: &http::Request<B>) -> Result<AuthMethod, AuthError> {
        let get_header = |name| request.headers().get(name).map(HeaderValue::as_bytes);

        // This check prevents DNS rebinding, where another name resolves to loopback.
        let expected_host = self.origin.strip_prefix("http://").map(str::as_bytes);
        if get_header(header::HOST) != expected_host {
            return Err(AuthError::HostMismatch);
        }

        // `SameSite` treats another port of this host as the same site.
        let is_origin_allowed = match get_header(header::ORIGIN) {
            Some(origin) => origin == self.origin.as_bytes(),
            None => request.method().is_safe(),
        };
        if !is_origin_allowed {
            return Err(AuthError::OriginMismatch);
        }

        let path = request.uri().path().as_bytes();
        if request.method() == Method::GET && is_equal_in_constant_time(path, &self.login_path) {
            if self.is_login_link_used.swap(true, Ordering::Relaxed) {
                return Err(AuthError::LoginLinkUsed);
            }
            return Ok(AuthMethod::LoginLink);
        }

        if !self.has_session_cookie(request.headers()) {
            return Err(AuthError::MissingSession);
        }
        Ok(AuthMethod::SessionCookie)
    }

    /// Parses cookies as bytes, because other programs' cookies for this host need not be ASCII.
    fn has_session_cookie(&self, headers: &HeaderMap) -> bool {
        headers
            .get_all(header::COOKIE)
            .iter()
            .flat_map(|header| header.as_bytes().split(|byte| *byte == b';'))
            .filter_map(|cookie| cookie.trim_ascii().strip_prefix(COOKIE_PREFIX.as_bytes()))
            .any(|token| is_equal_in_constant_time(token, &self.session_token))
    }

    /// Sets the session cookie and uses `Refresh` to load the first page. After an HTTP redirect, a
    /// browser would omit a `Strict` cookie if the link was clicked on another site.
    fn build_login_response(&self) -> Response {
        let Self {
            path_prefix,
            session_token,
            ..
        } = self;
        let cookie = format!(
            "{COOKIE_PREFIX}{session_token}; Path={path_prefix}/; HttpOnly; SameSite=Strict"
        );
        let headers = [
            (header::SET_COOKIE, cookie),
            (header::REFRESH, format!("0; url={path_prefix}/")),
        ];
        (headers, "Opening the dashboard.").into_response()
    }
}

fn generate_token() -> Result<String, BoxError> {
    let bytes = generate::<[u8; 16]>(&SystemRandom::new())
        .map_err(|_| "the system's random number generator failed")?;
    Ok(hex::encode(bytes.expose()))
}

/// Compares digests, so that the duration of the comparison reveals nothing about `secret`.
fn is_equal_in_constant_time(candidate: &[u8], secret: &str) -> bool {
    digest(&SHA256, candidate).as_ref() == digest(&SHA256, secret.as_bytes()).as_ref()
}

async fn require_session(
    State(auth): State<Arc<SessionAuth>>,
    request: Request,
    next: Next,
) -> Response {
    let mut response = match auth.authenticate_request(&request) {
        Ok(AuthMethod::LoginLink) => auth.build_login_response(),
        Ok(AuthMethod::SessionCookie) => next.run(request).await,
        Err(error) => (StatusCode::FORBIDDEN, error.to_string()).into_response(),
    };
    for (name, value) in SECURITY_HEADERS {
        response
            .headers_mut()
            .insert(name, HeaderValue::from_static(value));
    }
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    const ADDRESS: &str = "127.0.0.1:8400";
    const HOST_HEADER: (&str, &str) = ("host", ADDRESS);

    fn create_auth() -> SessionAuth {
        SessionAuth::new(ADDRESS.parse().unwrap()).unwrap()
    }

    fn send_request(
        auth: &SessionAuth,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
    ) -> Result<AuthMethod, AuthError> {
        let mut request = http::Request::builder().method(method).uri(path);
        for (name, value) in headers {
            request = request.header(*name, value.as_bytes());
        }
        auth.authenticate_request(&request.body(()).unwrap())
    }

    #[test]
    fn only_get_request_with_expected_host_consumes_login_link() {
        let auth = create_auth();
        let open_link = |method, headers: &[(&str, &str)]| {
            send_request(&auth, method, &auth.login_path, headers)
        };
        assert_eq!(
            open_link("HEAD", &[HOST_HEADER]),
            Err(AuthError::MissingSession)
        );
        assert_eq!(
            open_link("GET", &[("host", "other.test:8400")]),
            Err(AuthError::HostMismatch)
        );
        assert_eq!(open_link("GET", &[]), Err(AuthError::HostMismatch));
        assert_eq!(open_link("GET", &[HOST_HEADER]), Ok(AuthMethod::LoginLink));
        assert_eq!(
            open_link("GET", &[HOST_HEADER]),
            Err(AuthError::LoginLinkUsed)
        );
    }

    #[test]
    fn session_cookie_is_found_among_other_cookies_and_post_requires_same_origin() {
        let auth = create_auth();
        let cookies = format!("name=é; keymount=old; keymount={}", auth.session_token);
        let cookie = ("cookie", cookies.as_str());
        let request_root =
            |method, headers: &[(&str, &str)]| send_request(&auth, method, "/", headers);

        assert_eq!(
            request_root("GET", &[HOST_HEADER, cookie]),
            Ok(AuthMethod::SessionCookie)
        );
        assert_eq!(
            request_root("GET", &[HOST_HEADER, ("cookie", "keymount=")]),
            Err(AuthError::MissingSession)
        );
        assert_eq!(
            request_root("POST", &[HOST_HEADER, cookie]),
            Err(AuthError::OriginMismatch)
        );
        for origin in [
            "null",
            "http://127.0.0.1:8401",
            "http://127.0.0.1:84000",
            "https://127.0.0.1:8400",
        ] {
            let result = request_root("POST", &[HOST_HEADER, cookie, ("origin", origin)]);
            assert_eq!(result, Err(AuthError::OriginMismatch));
        }
        let result = request_root("POST", &[HOST_HEADER, cookie, ("origin", &auth.origin)]);
        assert_eq!(result, Ok(AuthMethod::SessionCookie));
    }
}
