//! The lines that `check` prints.

use std::fmt::Display;

use crate::cli::output::say;
use crate::payload::one_line;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Ok,
    /// It cannot be tested from here.
    Unknown,
    Warning,
    Failure,
}

#[derive(Default)]
pub struct Findings {
    pub failures: usize,
}

impl Findings {
    pub fn add(&mut self, verdict: Verdict, subject: &str, finding: impl Display) {
        self.failures += usize::from(verdict == Verdict::Failure);
        let label = match verdict {
            Verdict::Ok => "ok",
            Verdict::Unknown => "?",
            Verdict::Warning => "warn",
            Verdict::Failure => "FAIL",
        };
        say(&one_line(&format!("{label:<6}{subject}: {finding:#}")));
    }
}
