//! A secret string that can be serialized but not printed.

use std::hash::{Hash, Hasher};

use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize, Serializer};

/// A token or private key. `Debug` redacts the value. `Serialize` writes it, for the state store.
#[derive(Clone, Debug, Deserialize)]
#[serde(transparent)]
pub struct Credential(SecretString);

impl Credential {
    /// Returns the plaintext value, which the caller must not log.
    pub fn expose_secret(&self) -> &str {
        self.0.expose_secret()
    }
}

impl PartialEq for Credential {
    fn eq(&self, other: &Self) -> bool {
        self.expose_secret() == other.expose_secret()
    }
}

impl Eq for Credential {}

impl Hash for Credential {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.expose_secret().hash(state);
    }
}

impl From<&str> for Credential {
    fn from(plaintext: &str) -> Self {
        Self(plaintext.into())
    }
}

impl Serialize for Credential {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.expose_secret())
    }
}
