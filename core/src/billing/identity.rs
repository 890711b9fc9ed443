//! An object's kind and id, which together say which object of a source is meant.

use super::Kind;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Identity<'a> {
    /// Empty if it is not known.
    pub kind: &'a str,
    pub id: &'a str,
}

impl<'a> Identity<'a> {
    pub fn new(kind: &'a Kind, id: &'a str) -> Self {
        Self { kind: kind.as_str(), id }
    }

    /// Whether the object of `kind` with the same id is this one. Processors that use plain numbers
    /// count each kind by itself. Elsewhere one object can be both an invoice and its payment.
    /// `tallyhook.same_kind` has the same rule.
    pub fn is(&self, kind: &str) -> bool {
        let kinds = [self.kind, kind];
        let may_be_one =
            kinds.contains(&"") || kinds.iter().all(|kind| matches!(*kind, "invoice" | "payment"));
        self.kind == kind || may_be_one && !self.id.bytes().all(|byte| byte.is_ascii_digit())
    }

    pub fn is_customer(&self) -> bool {
        self.kind == Kind::Customer.as_str()
    }
}
