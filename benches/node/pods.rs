//! The pods that the benchmark mounts volumes for. Each driver has its own, bound to a Node with no
//! kubelet.

use std::cell::RefCell;
use std::collections::HashMap;

use super::*;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum PodPopulation {
    /// All pods share one ServiceAccount and one SecretProviderClass.
    Replicas,
    /// Each pod has its own ServiceAccount, and all share one SecretProviderClass.
    Accounts,
    /// Each pod has its own ServiceAccount and SecretProviderClass.
    Apps,
}

impl PodPopulation {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Replicas => "replicas",
            Self::Accounts => "accounts",
            Self::Apps => "apps",
        }
    }

    /// Returns the ServiceAccount and SecretProviderClass of one pod, and creates them if they are
    /// absent.
    pub(crate) fn create_identity(self, bench: &NodeBenchmark, index: usize) -> (String, String) {
        let own_name = format!("app-{index}");
        if self != Self::Replicas
            && !bench
                .fixture
                .has_object(&format!("serviceaccounts/{own_name}"))
        {
            bench.fixture.create_service_account(&own_name);
        }
        if self == Self::Apps
            && !bench
                .fixture
                .has_object(&format!("secretproviderclasses/{own_name}"))
        {
            bench.fixture.apply_class(&own_name, &bench.objects);
        }
        match self {
            Self::Replicas => ("app".into(), "static".into()),
            Self::Accounts => (own_name, "static".into()),
            Self::Apps => (own_name.clone(), own_name),
        }
    }
}

#[derive(Default)]
pub(crate) struct PodCache {
    identities: RefCell<HashMap<&'static str, Vec<(String, String)>>>,
    by_node: RefCell<HashMap<String, Vec<CsiCall>>>,
}

impl PodCache {
    /// Upstream's driver caches the pods of its node, and keeps retrying for any other.
    pub(crate) fn get_or_create_calls(
        &self,
        bench: &NodeBenchmark,
        node: &str,
        population: PodPopulation,
    ) -> Vec<CsiCall> {
        let fixture = bench.fixture;
        let mut identities = self.identities.borrow_mut();
        let is_first = !identities.contains_key(population.name());
        let identities = identities.entry(population.name()).or_insert_with(|| {
            (0..POD_COUNT)
                .map(|index| population.create_identity(bench, index))
                .collect()
        });
        let call = |(index, (account, class)): (usize, &(String, String))| {
            let spec = json!({"nodeName": node, "serviceAccountName": account, "tolerations": [{"operator": "Exists"}]});
            CsiCall::for_pod(
                fixture,
                &merge_json(
                    fixture.build_pod(&format!("{node}-{index}"), class),
                    json!({"spec": spec}),
                ),
            )
        };
        let create = || {
            call_api("POST", "/api/v1/nodes", json!({"metadata": {"name": node}}));
            identities.iter().enumerate().map(call).collect()
        };
        let calls = self
            .by_node
            .borrow_mut()
            .entry(node.into())
            .or_insert_with(create)
            .clone();
        if is_first {
            // A ServiceAccount's first login creates its Vault entity. That cost is excluded from
            // every driver.
            RUNTIME.block_on(join_all(
                calls
                    .iter()
                    .map(|call| request_directly(fixture, call, None)),
            ));
        }
        calls
    }
}
