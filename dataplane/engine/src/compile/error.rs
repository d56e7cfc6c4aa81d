//! Why a change or a question is refused.

use std::fmt::Display;

use sidelane_api::validate::Problem;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}", .0.iter().map(Problem::to_string).collect::<Vec<_>>().join("\n"))]
    Invalid(Vec<Problem>),
    #[error("{0}")]
    Memory(String),
}

impl Error {
    pub(crate) fn invalid(key: &str, cause: impl Display, remedy: impl Display) -> Self {
        Self::Invalid(vec![Problem::new(key, cause, remedy)])
    }
}
