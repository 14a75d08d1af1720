//! The forms that the wording of a typed result takes.

use serde::Serialize;

/// A result that reads as one line, such as a gate's failure.
pub trait Describe {
    fn describe(&self) -> String;
}

/// The wording of a finding.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Message {
    pub headline: String,
    pub detail: String,
    pub fixes: Vec<Fix>,
}

/// A line to type, and what it is for.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Fix {
    pub purpose: String,
    pub command: String,
}

impl Message {
    pub fn new(headline: impl Into<String>, detail: impl Into<String>) -> Self {
        Self { headline: headline.into(), detail: detail.into(), fixes: Vec::new() }
    }

    pub fn fix(self, purpose: impl Into<String>, command: impl Into<String>) -> Self {
        self.fix_if(true, purpose, command)
    }

    pub fn fix_if(
        mut self,
        applies: bool,
        purpose: impl Into<String>,
        command: impl Into<String>,
    ) -> Self {
        self.fixes.extend(applies.then(|| Fix::new(purpose, command)));
        self
    }
}

impl Fix {
    pub fn new(purpose: impl Into<String>, command: impl Into<String>) -> Self {
        Self { purpose: purpose.into(), command: command.into() }
    }
}
