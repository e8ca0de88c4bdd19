//! A Kubernetes object of a repository, with its file and the render that produced it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use keymount_common::object::str_or_empty;
use serde_json::Value;

use crate::waivers::Waivers;

/// A Kubernetes object and its location in a repository.
pub struct LocatedManifest {
    /// The object, as parsed or rendered.
    pub object: Value,
    /// The absolute path of its file: the template for Helm, and the kustomization for Kustomize.
    pub file: Arc<Path>,
    /// The line at which its YAML document starts, or 0 if the object was rendered.
    pub line: usize,
    /// The render that produced it. The objects of one render share this allocation.
    pub origin: Arc<ManifestOrigin>,
}

/// The properties that all objects of one render share.
#[derive(Default)]
pub struct ManifestOrigin {
    /// How the objects were produced from their files.
    pub method: RenderMethod,
    /// The Application that deploys the objects, if there is one.
    pub application: Option<OwningApplication>,
    /// The files that the render read.
    pub input_files: Vec<PathBuf>,
}

/// How an object was produced from its file.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum RenderMethod {
    /// The object is deployed as it is written.
    #[default]
    Plain,
    /// The object is an input of a kustomization, so it may be only a patch.
    Fragment,
    /// The object is the output of Helm or Kustomize.
    Rendered,
}

/// The Application that deploys an object.
pub struct OwningApplication {
    /// The name of the Application.
    pub name: String,
    /// The file that declares the Application.
    pub file: Arc<Path>,
    /// The directory of its root Application in an app of apps. Applications with different roots
    /// may target different clusters.
    pub root_directory: PathBuf,
    /// The destination cluster.
    pub cluster: String,
    /// The destination namespace, which is the default for its objects.
    pub namespace: String,
    /// Its `spec.priority`, which resolves ownership conflicts.
    pub priority: i32,
    /// The waivers in its annotation.
    pub waivers: Waivers,
}

impl ManifestOrigin {
    /// Returns whether the render read a Helm chart.
    pub fn is_chart(&self) -> bool {
        self.input_files
            .iter()
            .any(|file| file.ends_with("Chart.yaml"))
    }
}

impl LocatedManifest {
    /// Returns the kind of the object, or an empty string.
    pub fn kind(&self) -> &str {
        str_or_empty(&self.object["kind"])
    }

    /// Returns `metadata.name`, or an empty string.
    pub fn name(&self) -> &str {
        str_or_empty(&self.object["metadata"]["name"])
    }

    /// Returns `metadata.namespace`, or else the destination namespace of the owning Application.
    ///
    /// The result is empty if the namespace is chosen at deployment time.
    pub fn namespace(&self) -> &str {
        match str_or_empty(&self.object["metadata"]["namespace"]) {
            "" => self
                .origin
                .application
                .as_ref()
                .map_or("", |application| &application.namespace),
            namespace => namespace,
        }
    }

    /// Returns the value of the annotation `name`, or an empty string.
    pub fn get_annotation(&self, name: &str) -> &str {
        str_or_empty(&self.object["metadata"]["annotations"][name])
    }

    /// Returns whether the object is complete, and not a [`RenderMethod::Fragment`].
    pub fn is_complete(&self) -> bool {
        self.origin.method != RenderMethod::Fragment
    }

    /// Returns whether the object is a keymount or Argo CD Application.
    pub fn is_application(&self) -> bool {
        let group = str_or_empty(&self.object["apiVersion"]).split('/').next();
        self.kind() == "Application" && matches!(group, Some("argoproj.io" | "keymount.dev"))
    }
}
