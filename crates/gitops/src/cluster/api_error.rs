//! The error of a Kubernetes API request.

use http::StatusCode;

/// A failed request to an API server.
#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    /// The API server responded with an error status.
    #[error("{message}")]
    Status {
        /// The HTTP status code.
        code: u16,
        /// The API server's message.
        message: String,
        /// The fields that validation reported as forbidden.
        forbidden_fields: Vec<String>,
        /// Whether the status is about one object. Any other 404 comes from a kind that is not served or
        /// from a proxy, and so does not prove that the object is absent.
        is_about_object: bool,
    },
    /// The request was not sent, or no valid response arrived.
    #[error("{message}")]
    Transport {
        /// The root cause.
        message: String,
    },
    /// The request timed out.
    #[error("{server} did not respond in time")]
    Timeout {
        /// The URL of the API server.
        server: String,
    },
}

impl ApiError {
    /// Returns the HTTP status, or `None` if there was no response.
    pub(crate) fn status_code(&self) -> Option<StatusCode> {
        match self {
            Self::Status { code, .. } => StatusCode::from_u16(*code).ok(),
            Self::Transport { .. } | Self::Timeout { .. } => None,
        }
    }

    /// Returns whether the status is 403.
    pub fn is_forbidden(&self) -> bool {
        self.status_code() == Some(StatusCode::FORBIDDEN)
    }

    /// Returns whether the status is 404, for the object or for its whole kind.
    pub fn is_not_found(&self) -> bool {
        self.status_code() == Some(StatusCode::NOT_FOUND)
    }

    /// Returns whether the status is 409.
    pub fn is_conflict(&self) -> bool {
        self.status_code() == Some(StatusCode::CONFLICT)
    }

    /// Returns whether the status is 422.
    pub fn is_invalid(&self) -> bool {
        self.status_code() == Some(StatusCode::UNPROCESSABLE_ENTITY)
    }

    /// Returns whether the response proves that the requested object does not exist.
    pub(crate) fn is_object_absent(&self) -> bool {
        self.is_not_found()
            && matches!(
                self,
                Self::Status {
                    is_about_object: true,
                    ..
                }
            )
    }

    /// Returns whether validation failed because a cluster IP or node port is in use. The API server
    /// reports that only in its message.
    pub(crate) fn is_allocation_conflict(&self) -> bool {
        matches!(self, Self::Status { message, .. } if message.contains("already allocated"))
    }

    /// Returns the fields that validation reported as forbidden.
    pub(crate) fn forbidden_fields(&self) -> &[String] {
        match self {
            Self::Status {
                forbidden_fields, ..
            } => forbidden_fields,
            Self::Transport { .. } | Self::Timeout { .. } => &[],
        }
    }

    /// Returns the text that came from outside this crate, so that the caller can redact it.
    pub(crate) fn message_mut(&mut self) -> Option<&mut String> {
        match self {
            Self::Status { message, .. } | Self::Transport { message } => Some(message),
            Self::Timeout { .. } => None,
        }
    }
}

impl From<kube::Error> for ApiError {
    fn from(error: kube::Error) -> Self {
        let message = keymount_api::describe_error(&error);
        let kube::Error::Api(status) = error else {
            return Self::Transport { message };
        };
        let mut is_about_object = false;
        let mut forbidden_fields = Vec::new();
        if let Some(details) = status.details {
            // The generic 404 for an unknown URL can have a name too. Only its message differs.
            is_about_object =
                !details.name.is_empty() && !status.message.contains("the requested resource");
            forbidden_fields = details
                .causes
                .into_iter()
                .filter(|cause| cause.reason == "FieldValueForbidden")
                .map(|cause| cause.field)
                .collect();
        }
        Self::Status {
            code: status.code,
            message,
            forbidden_fields,
            is_about_object,
        }
    }
}

impl From<kube::core::request::Error> for ApiError {
    fn from(error: kube::core::request::Error) -> Self {
        kube::Error::BuildRequest(error).into()
    }
}
