//! What a scene of the drill found.

use serde::Serialize;

use crate::sample::Audit;

#[derive(Serialize)]
pub struct Verdict {
    pub name: &'static str,
    pub question: &'static str,
    pub passed: bool,
    #[serde(flatten)]
    pub finding: Finding,
}

/// What one scene counted, and what was wrong.
#[derive(Default, Serialize)]
pub struct Finding {
    #[serde(serialize_with = "as_map")]
    pub counts: Vec<(&'static str, usize)>,
    pub misses: Vec<String>,
}

fn as_map<S: serde::Serializer>(
    counts: &[(&str, usize)],
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_map(counts.iter().copied())
}

impl Finding {
    /// `name` says what the audit's rows are.
    pub fn add(&mut self, name: &'static str, audit: Audit) {
        self.count(name, audit.rows);
        self.count("uncertain", audit.uncertain);
        self.count("wrong", audit.misses.len());
        self.misses.extend(audit.misses.into_iter().take(20));
    }

    pub fn count(&mut self, name: &'static str, count: usize) {
        self.counts.push((name, count));
    }

    /// Counts something of which there should be `expected`.
    pub fn expect(&mut self, name: &'static str, count: usize, expected: usize) {
        self.count(name, count);
        if count != expected {
            self.misses
                .push(format!("{}: {count}, and should be {expected}", name.replace('_', " ")));
        }
    }
}
