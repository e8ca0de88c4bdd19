//! Applications and AppProjects that another Application manages, and the tree that they form.

use std::collections::BTreeMap;

use keymount_api::application::{Application, GROUP, remove_null_fields};
use keymount_api::application_status::ResourceKey;
use keymount_common::object::str_or_empty;
use kube::ResourceExt;
use serde_json::Value;

use super::application_id::ApplicationId;
use super::tracking::find_owner_in_metadata;

/// An Application and its position in the tree of Applications.
pub struct TreeNode<'a> {
    /// The Application.
    pub application: &'a Application,
    /// The Application that applied it, which may be absent from the tree.
    pub parent: Option<ApplicationId>,
    /// The number of its ancestors in the tree.
    pub depth: usize,
}

/// Returns whether `key` is an Application or an AppProject.
pub fn is_child_resource(key: &ResourceKey) -> bool {
    matches!(key.group_kind(), (GROUP, "Application" | "AppProject"))
}

/// Converts the manifest of an Argo CD Application or AppProject to keymount's API group.
///
/// Returns whether `object` is an Application or AppProject of either group.
pub fn convert_argo_resource(object: &mut Value) -> bool {
    let is_child = matches!(
        str_or_empty(&object["apiVersion"]),
        "argoproj.io/v1alpha1" | "keymount.dev/v1alpha1"
    ) && matches!(str_or_empty(&object["kind"]), "Application" | "AppProject");
    if !is_child {
        return false;
    }
    object["apiVersion"] = "keymount.dev/v1alpha1".into();
    // A commit must not request a sync, confirm a deletion or write an inventory.
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|name, _| name != "status" && name != "operation");
    }
    remove_null_fields(object);
    // Argo CD's examples put its finalizer on projects, where nothing would ever remove it.
    if object["kind"] == "AppProject"
        && let Some(Value::Array(finalizers)) = object.pointer_mut("/metadata/finalizers")
    {
        finalizers.retain(|name| !str_or_empty(name).contains("argocd.argoproj.io"));
    }
    true
}

/// Returns the Application that applied `application`, unless it applied itself.
pub fn find_parent_id(application: &Application) -> Option<ApplicationId> {
    let namespace = application.namespace().unwrap_or_default();
    let key = ResourceKey::new(GROUP, "Application", &namespace, &application.name_any());
    let owner = find_owner_in_metadata(&key, &application.metadata)?;
    (owner != ApplicationId::from_application(application)).then_some(owner)
}

/// Lists `applications` depth first, each before its children. With `root_name`, it lists only the
/// Applications of that name and their descendants.
pub fn build_application_tree<'a>(
    applications: impl IntoIterator<Item = &'a Application>,
    root_name: Option<&str>,
) -> Vec<TreeNode<'a>> {
    let mut unvisited: BTreeMap<_, _> = applications
        .into_iter()
        .map(|application| (ApplicationId::from_application(application), application))
        .collect();
    let mut top_level = Vec::new();
    let mut children = BTreeMap::<_, Vec<_>>::new();
    for (id, application) in &unvisited {
        match find_parent_id(application) {
            Some(parent) if unvisited.contains_key(&parent) => {
                children.entry(parent).or_default().push(id.clone())
            }
            _ => top_level.push(id.clone()),
        }
    }
    let roots: Vec<_> = match root_name {
        Some(name) => {
            let named = unvisited
                .iter()
                .filter(|(_, application)| application.name_any() == name);
            named.map(|(id, _)| id.clone()).collect()
        }
        // An Application that no top-level one leads to is in a cycle, and comes last.
        None => top_level
            .into_iter()
            .chain(unvisited.keys().cloned())
            .collect(),
    };

    let mut stack: Vec<_> = roots.into_iter().rev().map(|id| (id, 0)).collect();
    let mut tree = Vec::new();
    while let Some((id, depth)) = stack.pop() {
        let Some(application) = unvisited.remove(&id) else {
            continue;
        };
        tree.push(TreeNode {
            application,
            parent: find_parent_id(application),
            depth,
        });
        for child in children.get(&id).into_iter().flatten().rev() {
            stack.push((child.clone(), depth + 1));
        }
    }
    tree
}
