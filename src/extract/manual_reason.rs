//! The reasons that a value cannot be extracted automatically.

/// Why a value needs a manual step, and what that step is. The message follows the value's
/// location.
///
/// `object`, `consumer` and `workload` are results of `describe_manifest`.
#[derive(Debug, thiserror::Error)]
pub(super) enum ManualReason {
    // The value itself.
    #[error(
        "it is inside a file. Have a template render that file from Vault, or have the program \
         read the value from a variable"
    )]
    InsideFile,
    #[error(
        "it is inside a script, whose shell would execute whatever a later value contains. Move \
         it to a variable in `env`, replace it with \"$NAME\", and run this again"
    )]
    InsideScript,
    #[error("it is not a string, so Kubernetes rejects it. Quote it, and run this again")]
    NotString,
    #[error("it holds a vault: reference too. Write the whole value in the workload's `env`")]
    ConfigMapValueWithReference,
    #[error("it is mixed with references. Replace it with ${{vault:PATH#KEY}} manually")]
    MixedWithReferences,
    #[error(
        "it is not in the variables or arguments of a pod's container, where a reference is sure \
         to work. Take it from a Secret that a SecretProviderClass syncs, or have a shell read it \
         from a variable"
    )]
    OutsideContainer,
    #[error(
        "another object has a different value for the same key of {vault_path}. Extract each \
         directory separately, with its own --prefix"
    )]
    ConflictingValue { vault_path: String },

    // The file that contains the value, and its renders.
    #[error("it is written outside the paths given. Add that path")]
    SourceOutOfScope,
    #[error("{object} needs it too, and is outside the paths given. Add that path")]
    ObjectOutOfScope { object: String },
    #[error(
        "a chart renders it. Store it in Vault, and have the chart put ${{vault:PATH#KEY}} in the \
         pod's `env`, and keymount.dev/inject: \"true\" in its annotations"
    )]
    RenderedByChart,
    #[error(
        "a kustomization generates or patches it. Move it to a ConfigMap or a patch in a file of \
         its own, and run this again"
    )]
    GeneratedByKustomization,
    #[error(
        "a base and an overlay both set it. Remove it from the base, and run this again; or write \
         each overlay's reference manually"
    )]
    OverriddenByOverlay,
    #[error(
        "the output of a kustomization for {object} is unknown: it does not render, or renames or \
         drops the object. Fix that, or write the reference manually"
    )]
    UnknownRenderOutput { object: String },
    #[error(
        "{object} cannot be edited in isolation, as when an anchor is shared, or the file is not \
         UTF-8 with LF or CRLF. Expand the anchor or convert the file, and run this again"
    )]
    UneditableText { object: String },

    // The ConfigMap that contains the value.
    #[error(
        "its ConfigMap is immutable. Remove `immutable`, run this again, and give the ConfigMap a \
         new name"
    )]
    ImmutableConfigMap,
    #[error("{file} refers to this key. Remove that, or write the reference manually")]
    KeyUsedByRenderInput { file: String },
    #[error("{file} cannot be read, and may use it. Fix that file first")]
    UnreadableConsumerFile { file: String },
    #[error("no workload here uses it. Remove it, or manually give its consumer a reference")]
    NoConsumer,

    // A consumer of that ConfigMap.
    #[error(
        "{consumer} may mean {other_config_map} instead. Keep each ConfigMap beside its own \
         workloads, or write the reference manually"
    )]
    AmbiguousConfigMap {
        consumer: String,
        other_config_map: String,
    },
    #[error(
        "{consumer} is shared, and gets this value in only some of its uses. Write the reference \
         in each overlay"
    )]
    SharedConsumer { consumer: String },
    #[error("{consumer} mounts it as a file. Mount that file from a SecretProviderClass instead")]
    MountedAsFile { consumer: String },
    #[error(
        "{consumer} reads it, and not in a pod's template that can be read. Give that a Secret \
         which a SecretProviderClass syncs"
    )]
    UnsupportedConsumer { consumer: String },
    #[error(
        "{consumer} has $({variable}) in a probe, which kubelet would begin to expand. Have a \
         shell read ${variable} there"
    )]
    UsedInProbe { consumer: String, variable: String },
    #[error(
        "{consumer} uses it, and comes from a chart. Write the reference in the chart's values"
    )]
    ConsumerFromChart { consumer: String },
    #[error("a patch sets the variables of {consumer}. Write the reference in that patch")]
    PatchedVariables { consumer: String },
    #[error("{consumer} sets {variable} again in `env`, and may see both values. Set it once")]
    RedefinedVariable { consumer: String, variable: String },
    #[error(
        "{consumer} also imports {import}, whose keys are not known here and would take \
         precedence. If that has no {variable}, list it first in `envFrom`; if it has, remove \
         this key"
    )]
    UnknownImport {
        consumer: String,
        import: String,
        variable: String,
    },

    // The workload that would receive the reference.
    #[error(
        "the pods of {workload} cannot be read. Fix what `keymount check` reports, or write the \
         reference manually"
    )]
    UnreadablePodTemplate { workload: String },
    #[error(
        "{patch_file} patches variables or annotations by position or as a whole, and could undo \
         a change to {workload}. Patch them by name, or write the reference manually"
    )]
    PositionalPatch {
        patch_file: String,
        workload: String,
    },
    #[error(
        "{workload} has a reference that the injector rejects. Fix what `keymount check` reports"
    )]
    InvalidReference { workload: String },
    #[error(
        "{workload} has opted out with keymount.dev/inject. Remove that, or give it the value \
         from a synced Secret"
    )]
    OptedOut { workload: String },
    #[error(
        "{workload} uses the Vault Agent's annotations, whose defaults change when it opts in. \
         Add keymount.dev/inject: \"true\" yourself, and run this again"
    )]
    UsesVaultAgent { workload: String },
    #[error(
        "{workload} has vault: references that keymount does not resolve yet. Add \
         keymount.dev/inject: \"true\" yourself, and run this again"
    )]
    UnresolvedReferences { workload: String },
    #[error(
        "{workload} uses it in a subPathExpr, where no reference works. Give that directory \
         another name"
    )]
    UsedInSubPathExpr { workload: String },
}
