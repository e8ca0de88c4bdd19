//! Errors in the parts of a pod's spec that injection reads or changes.

/// The reason that a pod cannot be given the volumes that it requests.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InjectionError {
    #[error("is required")]
    MissingSpec,
    #[error("they would add more than {} MiB to the pod. Use fewer directories or templates", .max_bytes >> 20)]
    PatchTooLarge { max_bytes: usize },
    #[error("keymount adds a volume of this name. Remove or rename the pod's own")]
    ConflictingVolume,
    #[error("it mounts {volume:?} at {mount_path}, where its secrets go. Move one of them")]
    ConflictingMount { volume: String, mount_path: String },
    #[error("the agent's files are at {mount_path} too. Set keymount.dev/mount-path")]
    ConflictingClassMount { mount_path: String },
    #[error("neither it nor its image has a command. Set its command")]
    MissingCommand,

    #[error(
        "must be a file in a ConfigMap volume of the container that agent-copy-volume-mounts \
         names. Mount it there, or put the text in agent-inject-template-NAME"
    )]
    TemplateFileNotMounted,
    #[error("the ConfigMap {config_map:?} does not exist, or has no key {key:?}")]
    TemplateFileNotFound { config_map: String, key: String },
    #[error("the file makes no Vault request. Mount its ConfigMap directly")]
    TemplateWithoutVaultCall,
    #[error("the first container must set its own securityContext.runAsUser, other than 0")]
    MissingRunAsUser,
    #[error(
        "must lead to a projected serviceAccountToken of the pod. Remove it, and set \
         keymount.dev/audience if the role needs one"
    )]
    TokenNotProjected,

    #[error("it does not exist yet, so its references cannot be known. Create it first")]
    MissingConfigMap,
    #[error("the variables expand to more than {} MiB", .max_bytes >> 20)]
    ContainerExpansionTooLarge { max_bytes: usize },
    #[error("their variables expand to more than {} MiB", .max_bytes >> 20)]
    PodExpansionTooLarge { max_bytes: usize },
    #[error("it uses a reference whose braces are not balanced")]
    UnbalancedBraces,
    #[error(
        "a $(VARIABLE) in a reference must have its value in the pod's own env. For the pod's \
         name, write {{pod.name}}"
    )]
    UnknownVariableInReference,
    #[error(
        "a write with a body cannot come from a Secret, since references are shown in the pod's spec"
    )]
    RequestBodyFromSecret,
    #[error("a reference needs a key: vault:PATH#KEY. For every key, use keymount.dev/env-from")]
    ReferenceWithoutKey,
}
