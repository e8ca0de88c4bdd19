//! The request handlers. A GET request changes nothing, and reads only from the API server.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::Router;
use axum::extract::{Path, RawQuery, State};
use axum::response::sse::{Event, Sse};
use axum::response::{Html, IntoResponse, Redirect, Response};
use axum::routing::{MethodRouter, get, post};
use futures::{Stream, StreamExt};
use http::StatusCode;
use http::header::CONTENT_TYPE;
use keymount_api::application::{Application, ApplicationOperation, REFRESH_ANNOTATION};
use keymount_api::{PodStatus, describe_error, has_status_code};
use kube::Api;
use kube::api::{Patch, PatchParams};
use serde_json::json;

use crate::access_report::{AccessReportCache, REPORT_TTL};
use crate::diff;
use crate::pages::application::ActionResult;
use crate::pages::{self, ListFilter, Page, PageLayout};
use crate::watch_cache::WatchCache;

const MIN_REDRAW_INTERVAL: Duration = Duration::from_millis(500);

/// The state that all handlers share.
pub(crate) struct DashboardState {
    pub(crate) client: kube::Client,
    pub(crate) layout: PageLayout,
    pub(crate) applications: WatchCache<Application>,
    pub(crate) volumes: WatchCache<PodStatus>,
    pub(crate) access_report: AccessReportCache,
}

type SharedState = State<Arc<DashboardState>>;

/// A button on the page of an Application.
#[derive(serde::Deserialize)]
#[serde(rename_all = "lowercase")]
enum ApplicationAction {
    Refresh,
    Sync,
    Prune,
    Diff,
}

pub(crate) fn build_router(state: DashboardState) -> Router {
    Router::new()
        .route("/", get(show_applications))
        .route("/apps/{namespace}/{name}", get(show_application))
        .route("/apps/{namespace}/{name}/{action}", post(run_action))
        .route("/volumes", get(show_volumes))
        .route("/access", get(show_access))
        .route("/changes/apps", get(stream_application_changes))
        .route("/changes/volumes", get(stream_volume_changes))
        .route("/changes/access", get(stream_access_changes))
        .route(
            "/style.css",
            serve_asset("text/css; charset=utf-8", include_str!("style.css")),
        )
        .route(
            "/live.js",
            serve_asset("text/javascript; charset=utf-8", include_str!("live.js")),
        )
        .route(
            "/icon.svg",
            serve_asset("image/svg+xml", include_str!("icon.svg")),
        )
        .with_state(Arc::new(state))
}

impl DashboardState {
    fn build_response(&self, page: &Page) -> Response {
        (
            page.status,
            Html(self.layout.render_document(page).into_string()),
        )
            .into_response()
    }

    async fn render_application(
        &self,
        namespace: &str,
        name: &str,
        result: Option<ActionResult>,
    ) -> Page {
        self.applications
            .read_state(|state| {
                pages::application::render_page(
                    state,
                    namespace,
                    name,
                    result.as_ref(),
                    SystemTime::now(),
                )
            })
            .await
    }
}

fn serve_asset(
    content_type: &'static str,
    content: &'static str,
) -> MethodRouter<Arc<DashboardState>> {
    get(move || async move { ([(CONTENT_TYPE, content_type)], content) })
}

async fn show_applications(State(state): SharedState, RawQuery(query): RawQuery) -> Response {
    let filter = ListFilter::from_query(query.as_deref());
    let page = state
        .applications
        .read_state(|applications| {
            pages::application_tree::render_page(applications, &filter, SystemTime::now())
        })
        .await;
    state.build_response(&page)
}

async fn show_volumes(State(state): SharedState, RawQuery(query): RawQuery) -> Response {
    let filter = ListFilter::from_query(query.as_deref());
    let page = state
        .volumes
        .read_state(|statuses| pages::volumes::render_page(statuses, &filter, SystemTime::now()))
        .await;
    state.build_response(&page)
}

async fn show_access(State(state): SharedState, RawQuery(query): RawQuery) -> Response {
    let report = state.access_report.load_report().await;
    state.build_response(&pages::access::render_page(
        &report,
        &ListFilter::from_query(query.as_deref()),
    ))
}

async fn show_application(
    State(state): SharedState,
    Path((namespace, name)): Path<(String, String)>,
) -> Response {
    state.build_response(&state.render_application(&namespace, &name, None).await)
}

async fn run_action(
    State(state): SharedState,
    Path((namespace, name, action)): Path<(String, String, ApplicationAction)>,
) -> Response {
    // This lookup ensures that only the name of an existing, visible Application reaches the API
    // server.
    let application = state
        .applications
        .read_state(|applications| applications.get_object(&namespace, &name))
        .await;
    let Some(application) = application else {
        return state.build_response(&state.render_application(&namespace, &name, None).await);
    };

    let api = Api::<Application>::namespaced(state.client.clone(), &namespace);
    let result = match action {
        ApplicationAction::Diff => {
            let result = ActionResult::Diff(diff::compute_diff(&application, &state.client).await);
            return state.build_response(
                &state
                    .render_application(&namespace, &name, Some(result))
                    .await,
            );
        }
        ApplicationAction::Refresh => request_refresh(&api, &name).await,
        ApplicationAction::Sync | ApplicationAction::Prune => {
            let operation =
                ApplicationOperation::new_manual_sync(matches!(action, ApplicationAction::Prune));
            operation.submit_request(&api, &name).await.map(drop)
        }
    };

    let Err(error) = result else {
        let url = pages::application::format_url(&namespace, &name);
        return Redirect::to(&format!("{}{url}", state.layout.base_path)).into_response();
    };
    let status = if has_status_code(&error, 403) {
        StatusCode::FORBIDDEN
    } else {
        StatusCode::BAD_GATEWAY
    };
    let result = ActionResult::Failed {
        message: describe_error(&error),
    };
    let page = state
        .render_application(&namespace, &name, Some(result))
        .await;
    state.build_response(&Page { status, ..page })
}

async fn request_refresh(api: &Api<Application>, name: &str) -> kube::Result<()> {
    let patch = Patch::Merge(json!({"metadata": {"annotations": {REFRESH_ANNOTATION: "normal"}}}));
    api.patch(name, &PatchParams::default(), &patch).await?;
    Ok(())
}

async fn stream_application_changes(State(state): SharedState) -> Response {
    build_event_stream(state.applications.watch_changes(MIN_REDRAW_INTERVAL))
}

async fn stream_volume_changes(State(state): SharedState) -> Response {
    build_event_stream(state.volumes.watch_changes(MIN_REDRAW_INTERVAL))
}

/// Workloads are not watched. A change to a volume indicates that they may have changed.
async fn stream_access_changes(State(state): SharedState) -> Response {
    build_event_stream(state.volumes.watch_changes(REPORT_TTL))
}

/// Sends a server-sent event for each change, which makes `live.js` redraw the page.
fn build_event_stream(changes: impl Stream<Item = ()> + Send + 'static) -> Response {
    Sse::new(changes.map(|()| Ok::<_, !>(Event::default().data("changed")))).into_response()
}
