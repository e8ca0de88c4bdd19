//! Errors in one input file.

/// The defect of an input file. Its text follows the path of the file in a message.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum FileError {
    /// The path does not exist in the repository.
    #[error("does not exist in this revision")]
    NotFound,
    /// The path does not exist in a packaged chart.
    #[error("does not exist in the chart")]
    NotFoundInChart,
    /// Reading the file failed with this I/O error message.
    #[error("cannot be read: {0}")]
    Unreadable(String),
    /// The path, or a symbolic link in it, leaves the repository.
    #[error("leads outside the repository")]
    OutsideRepository,
    /// The path leaves a packaged chart.
    #[error("leads outside the chart")]
    OutsideChart,
    /// Resolving the path follows too many symbolic links.
    #[error("is a loop of symbolic links")]
    SymlinkLoop,
    /// The target of the symbolic link does not exist.
    #[error("is a dangling symbolic link")]
    DanglingSymlink,
    /// The `path` of a source is a file.
    #[error("is a file; set path to its directory, and directory.include to its name")]
    SourcePathIsFile,
    /// A values file is a directory.
    #[error("is a directory, not a values file")]
    ValueFileIsDirectory,
    /// The directory is nested deeper than this limit.
    #[error("is nested deeper than {0} directories")]
    DirectoryTooDeep(usize),
    /// Listing the inputs visits too many paths.
    #[error("the source has too many files")]
    TooManyFiles,
    /// The inputs of a renderer exceed this number of bytes.
    #[error("the source is larger than {} MiB", .0 >> 20)]
    SourceTooLarge(usize),
    /// The files of a directory source exceed this number of bytes.
    #[error("the directory's manifests exceed {} MiB", .0 >> 20)]
    DirectoryTooLarge(usize),
    /// The parsed manifests of one render exceed the memory limit.
    #[error("the objects up to here are too large; split the Application")]
    ManifestsTooLarge,
    /// The parsed values of one file exceed the memory limit.
    #[error("contains too many values")]
    TooManyValues,
    /// The file is binary, or has an unsupported encoding.
    #[error("is not text; save it as UTF-8")]
    NotText,
    /// The file does not parse.
    #[error("invalid YAML: {0}")]
    InvalidYaml(YamlError),
    /// A document lacks this field.
    #[error("the document has no valid {0}, so it is not a complete manifest")]
    IncompleteManifest(&'static str),
    /// The output of a Helm template has this defect.
    #[error("renders {0}")]
    InvalidOutput(Box<FileError>),
    /// A document in a values file is not a mapping.
    #[error("values must be a YAML mapping")]
    ValuesNotMapping,
    /// Values from the cluster do not parse, or are not a mapping.
    #[error("is not a YAML mapping of values")]
    InvalidClusterValues,
    /// Expanding the template in `helm.values` failed with this message.
    #[error("{0}")]
    InvalidTemplate(String),
    /// The lock file has no matching version of the dependency with this name.
    #[error("does not match the dependency {0}; run helm dependency update")]
    StaleChartLock(String),
    /// A chart archive is corrupt or too large.
    #[error("cannot be unpacked: {0}")]
    InvalidArchive(std::io::ErrorKind),
    /// The directory has no kustomization, or several.
    #[error("must contain exactly one kustomization.yaml")]
    NoUniqueKustomization,
    /// The kustomization is not a mapping.
    #[error("is empty, or not a kustomization")]
    InvalidKustomization,
    /// The kustomization includes itself.
    #[error("is among its own bases")]
    KustomizationCycle,
    /// An `.argocd-source.yaml` has an unknown field. The value is the part of serde's message that
    /// names the field.
    #[error("{0}")]
    UnknownOverrideField(String),
    /// A field of an `.argocd-source.yaml` has the wrong type.
    #[error("a field has the wrong type")]
    InvalidOverrideType,
    /// An `.argocd-source.yaml` changes `helm.valuesFrom`.
    #[error("only the Application may set helm.valuesFrom")]
    ValuesFromOverride,
}

/// The reason why a text is not valid YAML. No variant quotes the text.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum YamlError {
    /// The parser reported a syntax error with this description.
    #[error("{0}")]
    Syntax(String),
    /// The parser found a character that cannot start a token.
    #[error("unexpected character")]
    UnexpectedCharacter,
    /// The text ends inside a node.
    #[error("unexpected end of input")]
    UnexpectedEnd,
    /// A node is nested deeper than this limit.
    #[error("nested deeper than {0} levels")]
    TooDeep(usize),
    /// An alias is inside the node that it refers to.
    #[error("an anchor contains itself")]
    RecursiveAnchor,
    /// The copies made for anchors and aliases exceed the memory limit.
    #[error("its aliases expand too far")]
    AliasExpansionLimit,
    /// A mapping key is null or a collection.
    #[error("a key is not text (is this a template?)")]
    InvalidKey,
    /// The value of a merge key is not a mapping or a sequence of mappings.
    #[error("<< needs a mapping")]
    InvalidMerge,
    /// A `!!binary` scalar does not decode.
    #[error("!!binary is not base64")]
    InvalidBinary,
    /// A number is infinite or NaN.
    #[error("JSON has no infinity or NaN")]
    NonFiniteNumber,
}
