//! Renders data as HTML. maud escapes all text, and nothing here bypasses that.

pub(crate) mod access;
pub(crate) mod application;
pub(crate) mod application_tree;
mod components;
pub(crate) mod volumes;

use http::StatusCode;
use kube::Resource;
use maud::{DOCTYPE, Markup, html};

use crate::watch_cache::{ListError, WatchState};

/// The head and the navigation bar that all pages share.
pub(crate) struct PageLayout {
    /// The path to which every URL is relative.
    pub(crate) base_path: String,
    pub(crate) cluster_host: String,
}

/// A rendered page without its layout.
pub(crate) struct Page {
    pub(crate) status: StatusCode,
    pub(crate) tab: NavigationTab,
    pub(crate) title: String,
    /// The URL at which `live.js` reloads the page, without its query.
    pub(crate) url: String,
    /// `live.js` redraws each element that has an `id` and the class `live`.
    pub(crate) body: Markup,
}

/// An entry of the navigation bar.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum NavigationTab {
    Applications,
    Volumes,
    Access,
}

impl NavigationTab {
    const ALL: [Self; 3] = [Self::Applications, Self::Volumes, Self::Access];

    fn title(self) -> &'static str {
        match self {
            Self::Applications => "Applications",
            Self::Volumes => "Volumes",
            Self::Access => "Access",
        }
    }

    fn page_url(self) -> &'static str {
        match self {
            Self::Applications => "./",
            Self::Volumes => "volumes",
            Self::Access => "access",
        }
    }

    fn event_stream_url(self) -> &'static str {
        match self {
            Self::Applications => "changes/apps",
            Self::Volumes => "changes/volumes",
            Self::Access => "changes/access",
        }
    }

    /// Returns this tab's page, with `filter_controls` above `content`.
    fn build_list_page(self, status: StatusCode, filter_controls: Markup, content: Markup) -> Page {
        let body = html! {
            .heading {
                h1 { (self.title()) }
                form.filter role="search" action=(self.page_url()) { (filter_controls) }
            }
            #content.live { (content) }
        };
        Page {
            status,
            tab: self,
            title: self.title().into(),
            url: self.page_url().into(),
            body,
        }
    }
}

impl PageLayout {
    pub(crate) fn render_document(&self, page: &Page) -> Markup {
        html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    title { (page.title) " · keymount" }
                    base href=(self.base_path);
                    link rel="icon" href="icon.svg";
                    link rel="stylesheet" href="style.css";
                    script type="module" src="live.js" {}
                }
                body data-url=(page.url) data-changes=(page.tab.event_stream_url()) {
                    (self.render_header(page.tab))
                    main { (page.body) }
                }
            }
        }
    }

    fn render_header(&self, current_tab: NavigationTab) -> Markup {
        html! {
            header {
                a.brand href="./" { img src="icon.svg" alt="" width="18" height="18"; "keymount" }
                nav {
                    @for tab in NavigationTab::ALL {
                        @let aria_current = (tab == current_tab).then_some("page");
                        a href=(tab.page_url()) aria-current=[aria_current] { (tab.title()) }
                    }
                }
                span.offline.state.bad role="alert" {
                    "Not updating: is keymount dashboard running?"
                }
                span.cluster title="The API server" { (self.cluster_host) }
            }
        }
    }
}

/// The query parameters of a list page.
#[derive(Default)]
pub(crate) struct ListFilter {
    search_text: String,
    /// The words of `search_text`, in lowercase.
    search_terms: Vec<String>,
    only_needing_attention: bool,
    namespace: Option<String>,
}

impl ListFilter {
    pub(crate) fn from_query(query: Option<&str>) -> Self {
        let mut filter = Self::default();
        for (name, value) in url::form_urlencoded::parse(query.unwrap_or_default().as_bytes()) {
            match &*name {
                "q" => filter.search_text = value.into(),
                "namespace" if !value.is_empty() => filter.namespace = Some(value.into()),
                "attention" => filter.only_needing_attention = true,
                _ => {}
            }
        }
        filter.search_terms = filter
            .search_text
            .split_whitespace()
            .map(str::to_lowercase)
            .collect();
        filter
    }

    /// Returns whether each search term occurs in at least one of `fields`.
    fn matches_search(&self, fields: &[&str]) -> bool {
        self.search_terms.iter().all(|term| {
            fields
                .iter()
                .any(|field| field.to_lowercase().contains(term))
        })
    }

    fn matches_row(&self, needs_attention: bool, fields: &[&str]) -> bool {
        (needs_attention || !self.only_needing_attention) && self.matches_search(fields)
    }

    fn render_search_box(&self, placeholder: &str) -> Markup {
        html! {
            input type="search" name="q" value=(self.search_text) placeholder=(placeholder)
                aria-label="Filter" autocomplete="off";
        }
    }

    fn render_controls(&self, placeholder: &str) -> Markup {
        html! {
            label {
                input type="checkbox" name="attention" checked[self.only_needing_attention];
                "Needs attention"
            }
            (self.render_search_box(placeholder))
        }
    }
}

/// Returns the status and content of a page whose objects, described by `plural_noun`, are
/// unreadable.
fn render_list_error(error: &ListError, plural_noun: &str) -> (StatusCode, Markup) {
    let status = match error {
        ListError::Forbidden { .. } => StatusCode::FORBIDDEN,
        ListError::CrdNotInstalled | ListError::RequestFailed { .. } => StatusCode::BAD_GATEWAY,
    };
    let content = html! {
        .empty {
            @match error {
                ListError::Forbidden { message } => {
                    h2 { "You may not see " (plural_noun) }
                    p { (message) }
                    p {
                        "The dashboard has only your kubeconfig's permissions. Request "
                        code { "list" } " and " code { "watch" } ", or specify your namespace: "
                        code { "keymount dashboard -n NAMESPACE" }
                    }
                }
                ListError::CrdNotInstalled => {
                    h2 { "This cluster has no " (plural_noun) }
                    p { "Install keymount's chart first." }
                }
                ListError::RequestFailed { message } => {
                    h2 { "Cannot read " (plural_noun) }
                    p { (message) }
                }
            }
        }
    };
    (status, content)
}

/// Calls `render_content` if `state` has objects. Otherwise, explains why it has none.
fn render_if_listed<K: Resource<DynamicType = ()> + Clone>(
    state: &WatchState<K>,
    plural_noun: &str,
    render_content: impl FnOnce() -> Markup,
) -> (StatusCode, Markup) {
    if !state.is_listed() {
        return match &state.error {
            Some(error) => render_list_error(error, plural_noun),
            None => (
                StatusCode::OK,
                components::render_empty_state("Waiting for the API server…"),
            ),
        };
    }
    let content = html! {
        @if let Some(ListError::RequestFailed { message }) = &state.error {
            p.notice.warn { "This may be out of date: " (message) }
        }
        (render_content())
    };
    (StatusCode::OK, content)
}
