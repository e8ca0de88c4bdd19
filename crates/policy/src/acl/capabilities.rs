//! The set of operations that a policy rule permits.

use std::fmt;

use keymount_vault::VaultRequest;

/// The capability names, indexed by bit.
const NAMES: [&str; 10] = [
    "deny",
    "create",
    "read",
    "update",
    "patch",
    "delete",
    "list",
    "sudo",
    "subscribe",
    "recover",
];

/// A set of capabilities. A set that contains `deny` contains nothing else.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Capabilities(u16);

impl Capabilities {
    /// The empty set.
    pub const NONE: Self = Self(0);
    /// The `deny` capability.
    pub const DENY: Self = Self(1);
    /// The `create` capability.
    pub const CREATE: Self = Self(1 << 1);
    /// The `read` capability.
    pub const READ: Self = Self(1 << 2);
    /// The `update` capability.
    pub const UPDATE: Self = Self(1 << 3);
    /// The `list` capability.
    pub const LIST: Self = Self(1 << 6);

    pub(crate) fn from_name(name: &str) -> Option<Self> {
        NAMES
            .iter()
            .position(|known| *known == name)
            .map(|bit| Self(1 << bit))
    }

    /// Returns the capability that Vault requires for `request` if its path already exists.
    pub(crate) fn required_by(request: &VaultRequest) -> Self {
        Self::from_name(request.determine_required_capability()).unwrap_or_default()
    }

    /// Merges two rules for one pattern as Vault does: the union, unless either denies.
    pub fn merge(self, other: Self) -> Self {
        if self == Self::DENY || other == Self::DENY {
            Self::DENY
        } else {
            Self(self.0 | other.0)
        }
    }

    /// Returns the capabilities that are in `self` but not in `other`.
    pub fn difference(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    /// Returns whether `other` is a subset of `self`.
    pub fn contains(self, other: Self) -> bool {
        other.difference(self).is_empty()
    }

    /// Returns whether the set has no capability.
    pub fn is_empty(self) -> bool {
        self == Self::NONE
    }

    /// Iterates over the names of the capabilities in the set.
    pub fn names(self) -> impl Iterator<Item = &'static str> {
        NAMES
            .into_iter()
            .enumerate()
            .filter(move |(bit, _)| self.0 & (1 << bit) != 0)
            .map(|(_, name)| name)
    }
}

/// Collects with [`Capabilities::merge`].
impl FromIterator<Capabilities> for Capabilities {
    fn from_iter<I: IntoIterator<Item = Self>>(sets: I) -> Self {
        sets.into_iter().fold(Self::NONE, Self::merge)
    }
}

impl fmt::Display for Capabilities {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(&self.names().collect::<Vec<_>>().join(", "))
    }
}

impl serde::Serialize for Capabilities {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.names())
    }
}
