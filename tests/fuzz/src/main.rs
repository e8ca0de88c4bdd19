//! Fuzzes keymount's own parsers. `make fuzz` runs it. Without the feature `fuzz`, it runs only the
//! seeds.

#![cfg_attr(feature = "fuzz", no_main)]

mod plans;
mod repositories;
mod seeds;
mod vault;

use std::sync::LazyLock;

struct FuzzTarget {
    name: &'static str,
    /// Panics if a property does not hold.
    check: fn(&str),
    /// The files and directories whose string literals are the dictionary and additional seeds.
    source_paths: &'static str,
    seeds: fn() -> Vec<String>,
}

const TARGETS: [FuzzTarget; 8] = [
    FuzzTarget {
        name: "references",
        check: plans::check_references,
        source_paths: "crates/env/src crates/plan/src/variables.rs crates/plan/src/pod_info.rs",
        seeds: Vec::new,
    },
    FuzzTarget {
        name: "annotations",
        check: plans::check_annotations,
        source_paths: "crates/plan/src crates/env/src",
        seeds: seeds::list_pod_seeds,
    },
    FuzzTarget {
        name: "objects",
        check: plans::check_objects,
        source_paths: "crates/plan/src/class crates/plan/src/pod_info.rs crates/plan/tests",
        seeds: seeds::list_object_seeds,
    },
    FuzzTarget {
        name: "pushes",
        check: repositories::check_push_events,
        source_paths: "crates/controller/src/applications",
        seeds: seeds::list_push_seeds,
    },
    FuzzTarget {
        name: "policies",
        check: vault::check_policies,
        source_paths: "crates/policy/src/acl.rs crates/policy/src/acl",
        seeds: seeds::list_policy_seeds,
    },
    FuzzTarget {
        name: "templates",
        check: vault::check_templates,
        source_paths: "crates/template/src",
        seeds: seeds::list_template_seeds,
    },
    FuzzTarget {
        name: "manifests",
        check: repositories::check_manifests,
        source_paths: "crates/source/src/yaml.rs crates/guard/src/detect/tests.rs tests/sources",
        seeds: seeds::list_manifest_seeds,
    },
    FuzzTarget {
        name: "sources",
        check: repositories::check_sources,
        source_paths: "crates/source/src/repository_url.rs crates/source/src/version.rs",
        seeds: Vec::new,
    },
];

/// A random secret value that no input can contain.
static CANARY: LazyLock<String> = LazyLock::new(|| format!("c{:x}", fastrand::u64(1 << 60..)));

impl FuzzTarget {
    fn list_all_seeds(&self) -> Vec<String> {
        [
            seeds::extract_string_literals(self.source_paths),
            (self.seeds)(),
        ]
        .concat()
    }
}

#[cfg(not(feature = "fuzz"))]
fn main() {
    for target in TARGETS {
        target
            .list_all_seeds()
            .iter()
            .for_each(|seed| (target.check)(seed));
        println!("{}: ok", target.name);
    }
}

#[cfg(feature = "fuzz")]
libfuzzer_sys::fuzz_target!(init: LazyLock::force(&SELECTED_TARGET), |bytes: &[u8]| (SELECTED_TARGET.check)(&String::from_utf8_lossy(bytes)));

/// The target that `FUZZ_DIRECTORY` is named after. Initializing it writes the seeds and the
/// dictionary there.
#[cfg_attr(not(feature = "fuzz"), expect(dead_code))]
static SELECTED_TARGET: LazyLock<FuzzTarget> = LazyLock::new(|| {
    let directory =
        std::path::PathBuf::from(std::env::var("FUZZ_DIRECTORY").expect("run `make fuzz`"));
    let target = TARGETS
        .into_iter()
        .find(|target| directory.ends_with(target.name))
        .expect("there is no such target");
    for seed in target.list_all_seeds() {
        std::fs::write(
            directory
                .join("corpus")
                .join(keymount_common::text::compute_stable_digest(&seed)),
            seed,
        )
        .unwrap();
    }
    std::fs::write(
        directory.join("words"),
        seeds::build_dictionary(target.source_paths),
    )
    .unwrap();
    target
});
