//! The Applications that each tool deploys, and the measurements on them.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt, stream};
use kube::Resource;
use kube::api::DynamicObject;

use crate::watch::{ObjectWatcher, get_api_resource, has_condition};
use keymount_benches::*;
use keymount_harness::manifests::*;
use keymount_harness::*;

const CONTROL_PLANE: [&str; 4] = ["apiserver", "etcd", "controller-manager", "proxy"];

/// One repository with a directory for each Application, and a namespace for their objects.
pub(crate) struct ManyAppsFixture {
    pub fixture: GitOpsFixture,
    pub count: usize,
}

fn read_control_plane_cpu_times() -> [Duration; CONTROL_PLANE.len()] {
    CONTROL_PLANE.map(|name| {
        read_cpu_time(&[fs::read_to_string(get_lab_path("pids").join(name))
            .unwrap()
            .trim()
            .into()])
    })
}

/// Waits until the control plane has finished the work of the previous run.
fn wait_until_cluster_idle() {
    let used = || read_control_plane_cpu_times().iter().sum::<Duration>();
    for _ in 0..600 {
        let before = used();
        sleep(Duration::from_secs(1));
        if used() - before < Duration::from_millis(200) {
            return;
        }
    }
    panic!("the cluster stays busy");
}

async fn apply_object(object: Value) -> reqwest::Result<()> {
    let [namespace, name] =
        ["namespace", "name"].map(|field| get_string(&object["metadata"][field]));
    let collection_path = DynamicObject::url_path(&get_api_resource(&object), Some(&namespace));
    let request = HTTP_CLIENT.patch(format!(
        "https://{HOST}:6443{collection_path}/{name}?fieldManager=bench"
    ));
    let request = request
        .header("Content-Type", "application/apply-patch+yaml")
        .body(object.to_string());
    request
        .send()
        .await?
        .error_for_status()?
        .bytes()
        .await
        .map(drop)
}

impl ManyAppsFixture {
    pub(crate) fn new(count: usize, is_kustomized: bool) -> Self {
        let applications = Self {
            fixture: GitOpsFixture::new_exclusive("bench"),
            count,
        };
        for index in 0..count {
            applications
                .fixture
                .write_manifests(&index.to_string(), &build_app_objects(index, "first"));
            if is_kustomized {
                applications.fixture.repo.write_file(
                    &format!("{index}/kustomization.yaml"),
                    "resources: [objects.yaml]",
                );
            }
        }
        applications.fixture.repo.commit();
        applications
    }

    /// Measures the time from the first write of `objects` until `count` objects of the last one's
    /// kind have `condition`. `pids` are the tool's processes, which must not have fetched the
    /// repository yet.
    pub(crate) fn measure_cold_start(
        &self,
        title: &str,
        pids: &[String],
        objects: Vec<Value>,
        condition: &str,
    ) {
        wait_until_cluster_idle();
        let watch = ObjectWatcher::start(objects.last().unwrap());
        let (fetch_count, writes) = (self.fixture.repo.count_fetches(), self.count_api_writes());
        let (start, tool_time, cluster) = (
            Instant::now(),
            read_cpu_time(pids),
            read_control_plane_cpu_times(),
        );
        RUNTIME
            .block_on(
                stream::iter(objects)
                    .map(apply_object)
                    .buffer_unordered(8)
                    .try_collect::<()>(),
            )
            .unwrap();
        let time =
            watch.wait_for_objects(self.count, |object| has_condition(object, condition)) - start;
        let tool_time = read_cpu_time(pids) - tool_time;
        let cluster: Vec<_> = read_control_plane_cpu_times()
            .into_iter()
            .zip(cluster)
            .map(|(now, then)| now - then)
            .collect();
        print_result(&format!("{title}, cold"), format!("{time:.1?}"));
        print_result(
            &format!("  processor time of {}", CONTROL_PLANE.join(", ")),
            format!("{cluster:.1?}"),
        );
        if !pids.is_empty() {
            print_result(
                "  its own, with git and the renderers",
                format!("{tool_time:.1?}"),
            );
            let (fetch_count, writes) = (
                self.fixture.repo.count_fetches() - fetch_count,
                self.count_api_writes() - writes,
            );
            print_result("  fetches, API writes", format!("{fetch_count}, {writes}"));
            print_memory("then", pids);
        }
    }

    /// Measures the lower bound: the same objects, applied by a client that does nothing else.
    pub(crate) fn apply_directly(&self) {
        let objects = (0..self.count).flat_map(|index| build_app_objects(index, "first"));
        let objects = objects
            .map(|object| object.with_namespace(&self.fixture.name))
            .collect();
        self.measure_cold_start(
            &format!("The objects of {} apps, applied directly", self.count),
            &[],
            objects,
            "Available",
        );
    }

    /// Counts the API writes of all ServiceAccounts, except Leases and dry runs.
    pub(crate) fn count_api_writes(&self) -> usize {
        let log = fs::read_to_string(get_lab_path("log/kube-audit.log")).unwrap();
        let others = [
            r#""verb":"get""#,
            r#""verb":"list""#,
            r#""verb":"watch""#,
            "/leases/",
            "dryRun=",
        ];
        log.lines()
            .filter(|line| !others.iter().any(|other| line.contains(other)))
            .count()
    }

    /// Changes one Application's ConfigMap in git, and returns the new value.
    pub(crate) fn push_change(&self, index: usize) -> String {
        let value = generate_random_hex();
        self.fixture
            .write_manifests(&index.to_string(), &build_app_objects(index, &value))
            .commit();
        value
    }

    /// Measures the time until a ConfigMap has the value that `change` returns, for `samples`
    /// evenly spaced Applications.
    pub(crate) fn measure_latency(
        &self,
        title: &str,
        samples: usize,
        mut change: impl FnMut(usize) -> (Instant, String),
    ) {
        let watch =
            ObjectWatcher::start(&build_config_map("any", "").with_namespace(&self.fixture.name));
        let time = |sample: usize| {
            wait_until_cluster_idle();
            watch.discard_pending();
            let index = (2 * sample + 1) * self.count / (2 * samples);
            let ((start, value), name) = (change(index), Some(format!("app-{index}")));
            let is_new = |map: &DynamicObject| {
                map.metadata.name == name && map.data["data"]["value"] == value
            };
            watch
                .wait_for_objects(1, is_new)
                .saturating_duration_since(start)
        };
        let times: Vec<_> = (0..samples).map(time).collect();
        let [min, median, max] = [0.0, 0.5, 1.0].map(|fraction| compute_quantile(&times, fraction));
        print_result(
            &format!("  {title}: median of {samples}"),
            format!("{median:.0?} ({min:.0?} to {max:.0?})"),
        );
    }
}

pub(crate) fn print_memory(when: &str, pids: &[String]) {
    let sum = |field| {
        pids.iter()
            .map(|pid| read_memory_kib(pid, field))
            .sum::<f64>()
            / 1024.0
    };
    let [resident, private, peak] = ["VmRSS", "RssAnon", "VmHWM"].map(sum);
    print_result(
        &format!("  memory {when}: resident, of which private, peak"),
        format!("{resident:.0} MiB, {private:.0} MiB, {peak:.0} MiB"),
    );
}

fn build_app_objects(index: usize, value: &str) -> [Value; 4] {
    let name = format!("app-{index}");
    let service = json!({"spec": {"selector": {"app": name}, "ports": [{"port": 80}]}});
    [
        build_config_map(&name, value),
        build_object("v1", "ServiceAccount", &name, json!({})),
        build_object("v1", "Service", &name, service),
        build_deployment(&name, 0),
    ]
}
