//! The inputs from which the Plan of an injected volume is built.

use crate::annotations::PodAnnotations;
use crate::pod_info::PodInfo;
use crate::vault_config::VaultConfig;

#[derive(Clone, Copy)]
pub(crate) struct VolumeContext<'a> {
    /// The volume's attributes, which are a copy of the pod's annotations.
    pub(crate) annotations: PodAnnotations<'a>,
    pub(crate) pod: &'a PodInfo,
    pub(crate) config: &'a VaultConfig,
}
