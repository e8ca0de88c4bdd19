//! Health assessment of a live object, from its spec and status alone.

use keymount_api::application::GROUP;
use keymount_api::application_status::HealthStatus::{Degraded, Healthy, Progressing, Suspended};
use keymount_api::application_status::{HealthAssessment, HealthStatus, ResourceKey};
use keymount_common::object::{array_or_empty, str_or_empty};
use keymount_common::text::truncate_bytes;
use serde_json::Value;

use super::tracking::get_annotation;

const MAX_MESSAGE_BYTES: usize = 1000;

/// The parts of an object that its health depends on.
struct ObjectView<'a> {
    generation: Option<i64>,
    spec: &'a Value,
    status: &'a Value,
}

/// A condition type, a condition status, and the health that they imply.
type ConditionRule = (&'static str, &'static str, HealthStatus);

/// Assesses the health of `object`. Returns `None` if its kind has no notion of health.
pub(crate) fn assess_health(key: &ResourceKey, object: &Value) -> Option<HealthAssessment> {
    if !object["metadata"]["deletionTimestamp"].is_null() {
        return Some(match find_deletion_blocker(object) {
            Some(reason) => build_assessment(Progressing, format!("being deleted: {reason}")),
            None => build_assessment(Progressing, "being deleted"),
        });
    }
    if get_annotation(object, "argocd.argoproj.io/ignore-healthcheck") == Some("true") {
        return None;
    }
    let view = ObjectView::new(object);
    if view.is_status_outdated(key) {
        return Some(build_assessment(
            Progressing,
            "its controller has not seen this version yet",
        ));
    }
    let health = match key.group_kind() {
        ("apps", "Deployment") => view.assess_deployment(),
        ("apps", "StatefulSet") => view.assess_stateful_set(),
        ("apps", "DaemonSet") => view.assess_daemon_set(),
        ("apps", "ReplicaSet") => view.assess_replica_set(),
        ("batch", "Job") => view.assess_job(),
        ("", "Pod") => view.assess_pod(),
        ("", "PersistentVolumeClaim") => view.assess_volume_claim(),
        ("", "Service") => view.assess_service(),
        ("networking.k8s.io", "Ingress") => view.assess_ingress(),
        ("apiregistration.k8s.io", "APIService") => view.assess_api_service(),
        ("apiextensions.k8s.io", "CustomResourceDefinition") => view.assess_crd(),
        ("autoscaling", "HorizontalPodAutoscaler") => view.assess_autoscaler()?,
        (GROUP, "Application") => serde_json::from_value(view.status["health"].clone()).ok()?,
        _ => view.assess_standard_conditions()?,
    };
    Some(health)
}

/// Returns the message of the condition that says why the deletion of `object` cannot finish.
pub(super) fn find_deletion_blocker(object: &Value) -> Option<&str> {
    let view = ObjectView::new(object);
    ["ConfirmationRequired", "DeletionError"]
        .into_iter()
        .find_map(|name| view.find_condition_message(name, "True"))
}

fn build_assessment(status: HealthStatus, message: impl AsRef<str>) -> HealthAssessment {
    HealthAssessment::new(status, truncate_bytes(message.as_ref(), MAX_MESSAGE_BYTES))
}

impl<'a> ObjectView<'a> {
    fn new(object: &'a Value) -> Self {
        Self {
            generation: object["metadata"]["generation"].as_i64(),
            spec: &object["spec"],
            status: &object["status"],
        }
    }

    fn is_status_outdated(&self, key: &ResourceKey) -> bool {
        let observed_generation = self.status["observedGeneration"].as_i64();
        let always_reports_generation = (key.group == "apps" && key.kind != "ControllerRevision")
            || key.group_kind() == (GROUP, "Application");
        (always_reports_generation || observed_generation.is_some())
            && observed_generation < self.generation
    }

    fn find_condition(&self, name: &str) -> Option<&'a Value> {
        array_or_empty(&self.status["conditions"])
            .iter()
            .find(|condition| condition["type"] == name)
    }

    /// Returns the message, or else the reason, of the condition `name` if it has `status`.
    fn find_condition_message(&self, name: &str, status: &str) -> Option<&'a str> {
        let condition = self
            .find_condition(name)
            .filter(|condition| condition["status"] == status)?;
        Some(
            condition["message"]
                .as_str()
                .unwrap_or(str_or_empty(&condition["reason"])),
        )
    }

    /// Returns the health of the first of `rules` that matches.
    fn match_conditions(&self, rules: &[ConditionRule]) -> Option<HealthAssessment> {
        rules.iter().find_map(|&(name, status, health)| {
            let message = self.find_condition_message(name, status)?;
            Some(build_assessment(
                health,
                if health == Healthy { "" } else { message },
            ))
        })
    }

    fn get_status_count(&self, field: &str) -> i64 {
        self.status[field].as_i64().unwrap_or(0)
    }

    fn get_desired_replicas(&self) -> i64 {
        self.spec["replicas"].as_i64().unwrap_or(1)
    }

    fn has_load_balancer_address(&self) -> bool {
        !array_or_empty(&self.status["loadBalancer"]["ingress"]).is_empty()
    }

    /// Reports progress if the status `field`, which counts the pods in `state`, is below `expected_count`.
    fn find_missing_pods(
        &self,
        field: &str,
        state: &str,
        expected_count: i64,
    ) -> Option<HealthAssessment> {
        let count = self.get_status_count(field);
        if count >= expected_count {
            return None;
        }
        Some(build_assessment(
            Progressing,
            format!("{count} of {expected_count} pods are {state}"),
        ))
    }

    fn assess_deployment(&self) -> HealthAssessment {
        if self.spec["paused"] == true {
            return build_assessment(Suspended, "paused");
        }
        let replica_failure = self.find_condition_message("ReplicaFailure", "True");
        if let Some(progress) = self.find_condition("Progressing")
            && progress["reason"] == "ProgressDeadlineExceeded"
        {
            return build_assessment(
                Degraded,
                replica_failure.unwrap_or(str_or_empty(&progress["message"])),
            );
        }
        if let Some(message) = replica_failure {
            return build_assessment(Progressing, message);
        }
        if self.get_status_count("replicas") > self.get_status_count("updatedReplicas") {
            return build_assessment(Progressing, "old pods still run");
        }
        let replicas = self.get_desired_replicas();
        self.find_missing_pods("updatedReplicas", "updated", replicas)
            .or_else(|| self.find_missing_pods("availableReplicas", "available", replicas))
            .unwrap_or(build_assessment(Healthy, ""))
    }

    fn assess_stateful_set(&self) -> HealthAssessment {
        let replicas = self.get_desired_replicas();
        let strategy = &self.spec["updateStrategy"];
        let exempt_replicas = if strategy["type"] == "OnDelete" {
            replicas
        } else {
            strategy["rollingUpdate"]["partition"].as_i64().unwrap_or(0)
        };
        let replicas_to_update = replicas.saturating_sub(exempt_replicas);
        self.find_missing_pods("readyReplicas", "ready", replicas)
            .or_else(|| self.find_missing_pods("updatedReplicas", "updated", replicas_to_update))
            .unwrap_or(build_assessment(Healthy, ""))
    }

    fn assess_daemon_set(&self) -> HealthAssessment {
        if self.spec["updateStrategy"]["type"] == "OnDelete" {
            return build_assessment(Healthy, "");
        }
        let node_count = self.get_status_count("desiredNumberScheduled");
        self.find_missing_pods("updatedNumberScheduled", "updated", node_count)
            .or_else(|| self.find_missing_pods("numberAvailable", "available", node_count))
            .unwrap_or(build_assessment(Healthy, ""))
    }

    fn assess_replica_set(&self) -> HealthAssessment {
        self.match_conditions(&[("ReplicaFailure", "True", Degraded)])
            .or_else(|| {
                self.find_missing_pods(
                    "availableReplicas",
                    "available",
                    self.get_desired_replicas(),
                )
            })
            .unwrap_or(build_assessment(Healthy, ""))
    }

    fn assess_job(&self) -> HealthAssessment {
        let rules = [
            ("Failed", "True", Degraded),
            ("Complete", "True", Healthy),
            ("Suspended", "True", Suspended),
        ];
        self.match_conditions(&rules)
            .unwrap_or_else(|| build_assessment(Progressing, "running"))
    }

    fn assess_pod(&self) -> HealthAssessment {
        let restarts_always = !matches!(
            str_or_empty(&self.spec["restartPolicy"]),
            "Never" | "OnFailure"
        );
        match (
            str_or_empty(&self.status["phase"]),
            self.find_container_error(),
        ) {
            ("Succeeded", _) => build_assessment(Healthy, ""),
            ("Failed", _) => build_assessment(
                Degraded,
                self.status["message"].as_str().unwrap_or("it failed"),
            ),
            (_, Some(reason)) if restarts_always => build_assessment(Degraded, reason),
            (_, Some(reason)) => build_assessment(Progressing, reason),
            _ if restarts_always && self.find_condition_message("Ready", "True").is_some() => {
                build_assessment(Healthy, "")
            }
            (phase, None) => build_assessment(Progressing, phase.to_lowercase()),
        }
    }

    /// Returns the reason of the first container that is waiting because of an error.
    fn find_container_error(&self) -> Option<&'a str> {
        ["initContainerStatuses", "containerStatuses"]
            .into_iter()
            .flat_map(|field| array_or_empty(&self.status[field]))
            .map(|container| str_or_empty(&container["state"]["waiting"]["reason"]))
            .find(|reason| {
                reason.starts_with("Err")
                    || reason.ends_with("Error")
                    || reason.ends_with("BackOff")
            })
    }

    fn assess_volume_claim(&self) -> HealthAssessment {
        match str_or_empty(&self.status["phase"]) {
            "Bound" => build_assessment(Healthy, ""),
            "Lost" => build_assessment(Degraded, "its volume is lost"),
            _ => build_assessment(Progressing, "not bound yet"),
        }
    }

    fn assess_service(&self) -> HealthAssessment {
        if self.spec["type"] == "LoadBalancer" && !self.has_load_balancer_address() {
            return build_assessment(Progressing, "no address yet");
        }
        build_assessment(Healthy, "")
    }

    fn assess_ingress(&self) -> HealthAssessment {
        let message = if self.has_load_balancer_address() {
            ""
        } else {
            "it has no address"
        };
        build_assessment(Healthy, message)
    }

    fn assess_api_service(&self) -> HealthAssessment {
        self.match_conditions(&[
            ("Available", "True", Healthy),
            ("Available", "False", Progressing),
        ])
        .unwrap_or(build_assessment(Progressing, ""))
    }

    fn assess_crd(&self) -> HealthAssessment {
        self.match_conditions(&[
            ("NamesAccepted", "False", Degraded),
            ("Established", "True", Healthy),
        ])
        .unwrap_or_else(|| build_assessment(Progressing, "not established yet"))
    }

    fn assess_autoscaler(&self) -> Option<HealthAssessment> {
        for condition in array_or_empty(&self.status["conditions"]) {
            let reason = str_or_empty(&condition["reason"]);
            if reason.starts_with("Failed") || reason.starts_with("Invalid") {
                return Some(build_assessment(
                    Degraded,
                    str_or_empty(&condition["message"]),
                ));
            }
        }
        // `autoscaling/v1` has no `metrics`, and keeps its conditions in an annotation.
        self.spec.get("metrics")?;
        let health = self.match_conditions(&[
            ("AbleToScale", "True", Healthy),
            ("ScalingLimited", "True", Healthy),
        ]);
        Some(health.unwrap_or_else(|| build_assessment(Progressing, "not scaling yet")))
    }

    /// Assesses any other kind by the conditions that controllers conventionally report.
    fn assess_standard_conditions(&self) -> Option<HealthAssessment> {
        if let Some(health) = self.match_conditions(&[
            ("Stalled", "True", Degraded),
            ("Degraded", "True", Degraded),
        ]) {
            return Some(health);
        }
        let readiness = ["Ready", "Available"]
            .into_iter()
            .find_map(|name| self.find_condition(name))?;
        let is_current = readiness["observedGeneration"]
            .as_i64()
            .is_none_or(|observed| Some(observed) >= self.generation);
        if readiness["status"] == "True" && is_current {
            return Some(build_assessment(Healthy, ""));
        }
        Some(build_assessment(
            Progressing,
            str_or_empty(&readiness["message"]),
        ))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn health_of_each_kind_follows_its_status() {
        let condition = |name, status, reason| json!({"conditions": [{"type": name, "status": status, "reason": reason}]});
        let counts = |total, updated, ready| json!({"observedGeneration": 2, "replicas": total, "updatedReplicas": updated, "availableReplicas": ready, "readyReplicas": ready});
        let mut past_deadline = condition("Progressing", "False", "ProgressDeadlineExceeded");
        past_deadline["observedGeneration"] = 2.into();
        let two_replicas = json!({"replicas": 2});
        let empty = json!({});
        let partitioned =
            json!({"replicas": 2, "updateStrategy": {"rollingUpdate": {"partition": 1}}});
        let crashing =
            json!({"containerStatuses": [{"state": {"waiting": {"reason": "CrashLoopBackOff"}}}]});
        for (kind, spec, status, expected) in [
            (
                "apps/Deployment",
                &two_replicas,
                counts(2, 2, 2),
                Some(Healthy),
            ),
            (
                "apps/Deployment",
                &two_replicas,
                counts(3, 2, 2),
                Some(Progressing),
            ),
            (
                "apps/Deployment",
                &two_replicas,
                counts(2, 2, 1),
                Some(Progressing),
            ),
            (
                "apps/Deployment",
                &json!({"replicas": 0}),
                json!({}),
                Some(Progressing),
            ),
            (
                "apps/Deployment",
                &json!({"paused": true}),
                counts(0, 0, 0),
                Some(Suspended),
            ),
            (
                "apps/Deployment",
                &two_replicas,
                past_deadline,
                Some(Degraded),
            ),
            (
                "apps/StatefulSet",
                &two_replicas,
                counts(2, 1, 2),
                Some(Progressing),
            ),
            (
                "apps/StatefulSet",
                &partitioned,
                counts(2, 1, 2),
                Some(Healthy),
            ),
            (
                "apps/DaemonSet",
                &empty,
                json!({"observedGeneration": 2, "desiredNumberScheduled": 1}),
                Some(Progressing),
            ),
            ("batch/Job", &empty, json!({}), Some(Progressing)),
            (
                "batch/Job",
                &empty,
                condition("Failed", "True", ""),
                Some(Degraded),
            ),
            ("/Pod", &empty, crashing, Some(Degraded)),
            (
                "/Pod",
                &json!({"restartPolicy": "Never"}),
                condition("Ready", "True", ""),
                Some(Progressing),
            ),
            (
                "/Service",
                &json!({"type": "LoadBalancer"}),
                json!({}),
                Some(Progressing),
            ),
            (
                "networking.k8s.io/Ingress",
                &empty,
                json!({}),
                Some(Healthy),
            ),
            ("/ConfigMap", &empty, json!(null), None),
            (
                "a.test/Thing",
                &empty,
                condition("Ready", "False", ""),
                Some(Progressing),
            ),
            (
                "a.test/Thing",
                &empty,
                condition("Available", "True", ""),
                Some(Healthy),
            ),
            (
                "a.test/Thing",
                &empty,
                condition("Stalled", "True", ""),
                Some(Degraded),
            ),
            ("a.test/Thing", &empty, json!({"conditions": "odd"}), None),
            (
                "keymount.dev/Application",
                &empty,
                json!({"observedGeneration": 1, "health": {"status": "Healthy"}}),
                Some(Progressing),
            ),
            (
                "keymount.dev/Application",
                &empty,
                json!({"observedGeneration": 2, "health": {"status": "Degraded"}}),
                Some(Degraded),
            ),
        ] {
            let (group, name) = kind.split_once('/').unwrap();
            let object = json!({"metadata": {"generation": 2}, "spec": spec, "status": status});
            assert_eq!(
                assess_health(&ResourceKey::new(group, name, "", ""), &object)
                    .map(|health| health.status),
                expected,
                "{kind} {object}"
            );
        }
    }
}
