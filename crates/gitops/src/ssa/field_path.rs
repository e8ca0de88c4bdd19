//! Paths that select fields of an object, and copying of the values that they select.

use serde_json::Value;

/// A path from the root of an object. It may select several fields.
pub(crate) type FieldPath = Vec<PathSegment>;

/// One segment of a [`FieldPath`].
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum PathSegment {
    /// The field of this name, or in a list the item at this index.
    Field(String),
    /// Every field or list item.
    Wildcard,
    /// Continues only if the current value has `expected` at the JSON pointer `pointer`.
    Filter { pointer: String, expected: Value },
}

/// Returns the paths at which `left` differs from `right`.
pub(crate) fn find_differing_paths(left: &Value, right: &Value) -> Vec<FieldPath> {
    if left == right {
        return Vec::new();
    }
    let mut paths = Vec::new();
    let mut compare_children = |name: &str, left: &Value, right: &Value| {
        for mut path in find_differing_paths(left, right) {
            path.insert(0, PathSegment::Field(name.into()));
            paths.push(path);
        }
    };
    match (left, right) {
        (Value::Object(fields), Value::Object(_)) => {
            for (name, value) in fields {
                compare_children(name, value, &right[name]);
            }
        }
        (Value::Array(left_items), Value::Array(right_items))
            if left_items.len() == right_items.len() =>
        {
            for (index, item) in left_items.iter().enumerate() {
                compare_children(&index.to_string(), item, &right_items[index]);
            }
        }
        _ => return vec![FieldPath::new()],
    }
    paths
}

/// Gives `desired` the values that `live` has at `paths`.
pub(crate) fn copy_values(desired: &mut Value, live: &Value, paths: &[FieldPath]) {
    for path in paths {
        copy_value(desired, live, path, false);
    }
}

fn copy_value(desired: &mut Value, live: &Value, path: &[PathSegment], is_in_list: bool) {
    match (path, desired) {
        ([] | [PathSegment::Wildcard], desired) if !live.is_null() => *desired = live.clone(),
        ([PathSegment::Filter { pointer, expected }, rest @ ..], desired)
            if live.pointer(pointer).or(desired.pointer(pointer)) == Some(expected) =>
        {
            copy_value(desired, live, rest, is_in_list);
        }
        ([PathSegment::Field(name)], Value::Object(fields)) => match live.get(name) {
            None => {
                fields.remove(name);
            }
            // An atomic list is replaced as a whole, and would lose a field that the manifest omits.
            Some(value) if is_in_list || fields.contains_key(name) => {
                fields.insert(name.clone(), value.clone());
            }
            Some(_) => {}
        },
        ([PathSegment::Field(name), rest @ ..], Value::Object(fields)) => {
            if let (Some(desired), Some(live)) = (fields.get_mut(name), live.get(name)) {
                copy_value(desired, live, rest, is_in_list);
            }
        }
        ([PathSegment::Wildcard, rest @ ..], Value::Object(fields)) => {
            for (name, desired) in fields {
                copy_value(desired, &live[name], rest, is_in_list);
            }
        }
        ([segment, rest @ ..], Value::Array(items)) => {
            for (index, item) in items.iter_mut().enumerate() {
                if segment.selects_index(index)
                    && let Some(live_item) = find_live_item(item, index, live)
                {
                    copy_value(item, live_item, rest, true);
                }
            }
        }
        _ => {}
    }
}

impl PathSegment {
    fn selects_index(&self, index: usize) -> bool {
        match self {
            Self::Field(name) => *name == index.to_string(),
            Self::Wildcard => true,
            Self::Filter { .. } => false,
        }
    }
}

/// Finds the item of `live_list` with the name of `item`, because other managers may have inserted
/// items. An item without a name is matched by `index`.
fn find_live_item<'a>(item: &Value, index: usize, live_list: &'a Value) -> Option<&'a Value> {
    let name = &item["name"];
    if let Some(live_item) = live_list.get(index)
        && live_item["name"] == *name
    {
        return Some(live_item);
    }
    if name.is_null() {
        return None;
    }
    live_list
        .as_array()?
        .iter()
        .find(|live_item| live_item["name"] == *name)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn copying_differing_paths_restores_first_render() {
        let render = |random| json!({"data": {"same": 0, "password": random}, "env": [{"name": "A", "value": random}]});
        let mut second = render(2);
        let paths = find_differing_paths(&second, &render(3));
        copy_values(&mut second, &render(1), &paths);
        assert_eq!(second, render(1));
    }
}
