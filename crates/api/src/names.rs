//! Well-known names, and the syntax of object names.

/// The name of the CSI driver, unless the admin configures another.
pub const DEFAULT_DRIVER_NAME: &str = "secrets-store.csi.k8s.io";

/// The field manager of keymount's writes.
pub const FIELD_MANAGER: &str = "keymount";

/// An annotation on a SecretProviderClass or pod status. A new value makes nodes read Vault again.
pub const REFRESH_ANNOTATION: &str = "keymount.dev/refresh";

/// The volume attribute that names a SecretProviderClass.
pub const CLASS_ATTRIBUTE: &str = "secretProviderClass";

/// The maximum length of the name of a Kubernetes object.
pub const MAX_NAME_BYTES: usize = 253;

/// Returns whether `name` has the length and characters of a Kubernetes object name, which makes
/// it safe in a URL, a selector and a file name.
pub fn is_valid_name(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len())
        && !name.starts_with('.')
        && name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'.'))
}
