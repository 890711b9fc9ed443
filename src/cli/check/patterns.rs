//! Finds the patterns that can never match, and the word that was probably meant.

use strsim::damerau_levenshtein;

use super::findings::Verdict;
use crate::billing::Kind;
use crate::billing::message::ANNOUNCEMENTS;
use crate::messages::routes::matches;
use crate::providers::Guide;

/// A word that takes more edits than this to correct is not a slip.
const EDITS_MAX: usize = 2;

/// `guides` are those of the sources that the recipient hears. `None` if the pattern is sound.
pub fn judge(pattern: &str, guides: &[Guide]) -> Option<(Verdict, String)> {
    let never =
        |advice: String| Some((Verdict::Failure, format!("`{pattern}` can never match; {advice}")));
    let lower = pattern.to_lowercase();
    if lower.starts_with("tallyhook.") {
        if pattern.starts_with("tallyhook.")
            && ANNOUNCEMENTS.iter().any(|one| matches(pattern, one))
        {
            return None;
        }
        let meant = nearest(&lower, ANNOUNCEMENTS).map(did_you_mean);
        return never(
            meant.unwrap_or(format!("tallyhook's own messages are {}", ANNOUNCEMENTS.join(", "))),
        );
    }
    let known = Vec::from_iter(guides.iter().flat_map(Guide::message_types));
    if pattern == "*" || known.iter().any(|one| matches(pattern, one)) {
        return None;
    }
    if pattern.contains(char::is_whitespace) {
        return never("put commas between the types of a list".into());
    }
    let knows_all_kinds =
        !guides.is_empty() && guides.iter().all(|guide| !guide.statuses.is_empty());
    if let Some((family @ ("became" | "changed"), rest)) = lower.split_once('.')
        && knows_all_kinds
        && let Some(advice) = correct(family, rest, guides)
    {
        return never(advice);
    }
    // A processor has more types of event, and kinds of object, than we list.
    let all = || known.iter().map(String::as_str).chain(ANNOUNCEMENTS);
    let longer = all().find(|one| one.ends_with(&format!(".{pattern}")));
    Some(match longer.or_else(|| nearest(&lower, all())) {
        Some(meant) => (
            Verdict::Warning,
            format!("`{pattern}` matches no known type; {}", did_you_mean(meant)),
        ),
        None => (Verdict::Unknown, format!("cannot tell whether `{pattern}` will ever match")),
    })
}

/// `rest` is a kind, and perhaps a status. `None` unless it is clear which kind was meant.
fn correct(family: &str, rest: &str, guides: &[Guide]) -> Option<String> {
    let kinds = || guides.iter().flat_map(Guide::kinds);
    let synonyms = guides.iter().flat_map(|guide| guide.synonyms);
    // One processor's synonym can be another's kind.
    let mut synonyms = synonyms.filter(|(word, _)| kinds().all(|kind| kind != *word));
    let (typed, status) = match synonyms.clone().any(|(word, _)| *word == rest) {
        true => (rest, ""),
        false => rest.rsplit_once('.').unwrap_or((rest, "")),
    };
    let synonym = synonyms.find(|(word, _)| *word == typed).map(|(_, kind)| *kind);
    let Some(kind) = synonym.or_else(|| nearest(typed, kinds())).or((typed == "*").then_some("*"))
    else {
        let listed = Vec::from_iter(kinds()).join(", ");
        return Kind::from(typed)
            .is_typed()
            .then(|| format!("the kinds that send messages are {listed}"));
    };
    let statuses_of = |wanted: &str| {
        let rows =
            guides.iter().flat_map(|guide| guide.statuses).filter(|row| matches(wanted, row.0));
        Vec::from_iter(rows.flat_map(|(_, statuses, _)| statuses.split_whitespace()))
    };
    let statuses = statuses_of(kind);
    if let Some(status) = nearest(status, statuses.iter().copied()) {
        return Some(did_you_mean(&format!("became.{kind}.{status}")));
    }
    if kind == "*" {
        return None;
    }
    if family == "changed" || statuses.is_empty() {
        return Some(did_you_mean(&format!("changed.{kind}")));
    }
    // A payment that is refunded or disputed keeps its status, and another object tells the news.
    let other = ["refund", "dispute"]
        .into_iter()
        .find(|other| status.starts_with(other) && !statuses_of(other).is_empty());
    Some(match (status, other) {
        ("" | "*", _) => did_you_mean(&format!("became.{kind}.*")),
        (_, Some(other)) => {
            let status = if statuses_of(other).contains(&"succeeded") { "succeeded" } else { "*" };
            format!(
                "the kind is `{kind}`, which has no such status; {}",
                did_you_mean(&format!("became.{other}.{status}"))
            )
        }
        _ => format!("the statuses of `{kind}` are {}", statuses.join(", ")),
    })
}

fn nearest<'a>(lower: &str, words: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let scored =
        words.into_iter().map(|word| (damerau_levenshtein(lower, &word.to_lowercase()), word));
    // Any short word is a few edits from any other.
    let allowed = EDITS_MAX.min(lower.len().div_ceil(3));
    scored
        .filter(|(edits, _)| *edits <= allowed)
        .min_by_key(|(edits, _)| *edits)
        .map(|(_, word)| word)
}

fn did_you_mean(meant: &str) -> String {
    format!("did you mean `{meant}`?")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::providers::named;

    fn judged(pattern: &str, providers: &str) -> Option<(Verdict, String)> {
        judge(
            pattern,
            &Vec::from_iter(providers.split(' ').map(|name| named(name).unwrap().guide())),
        )
    }

    #[test]
    fn sound_patterns_pass() {
        let sound = "* became.* became.*.paid changed.customer invoice.* customer.subscription.trial_will_end \
                     tallyhook.* tallyhook.access.granted became.subscription.canceled";
        for pattern in sound.split(' ') {
            assert_eq!(judged(pattern, "stripe"), None, "{pattern}");
        }
        assert_eq!(judged("became.subscription.cancelled", "stripe lemonsqueezy"), None);
    }

    #[test]
    fn a_slip_gets_the_right_word() {
        use Verdict::{Failure, Unknown, Warning};
        for (pattern, provider, verdict, advice) in [
            ("became.charge.refunded", "stripe", Failure, "`became.refund.succeeded`?"),
            ("became.charge.succeeded", "stripe", Failure, "`became.payment.succeeded`?"),
            ("became.subscription.cancelled", "stripe", Failure, "`became.subscription.canceled`?"),
            ("became.*.cancelled", "stripe", Failure, "`became.*.canceled`?"),
            ("Became.Subscriptions.Active", "stripe", Failure, "`became.subscription.active`?"),
            ("became.subscription.active", "square", Failure, "`became.subscription.ACTIVE`?"),
            ("became.checkout.session.paid", "stripe", Failure, "`became.checkout.paid`?"),
            ("became.checkout.completed", "stripe", Failure, "saved, processing, paid"),
            ("became.subscription", "stripe", Failure, "`became.subscription.*`?"),
            ("became.customer.created", "stripe", Failure, "`changed.customer`?"),
            ("changed.checkout.session", "stripe", Failure, "`changed.checkout`?"),
            ("changed.invoice.*", "stripe", Failure, "`changed.invoice`?"),
            ("became.invoice.paid", "polar", Failure, "`became.order.paid`?"),
            ("changed.price", "adyen", Failure, "payment, refund, dispute"),
            ("tallyhook.access.grant", "stripe", Failure, "`tallyhook.access.granted`?"),
            ("invoice.paid charge.failed", "stripe", Failure, "commas"),
            ("invoice.payed", "stripe", Warning, "`invoice.paid`?"),
            ("subscription.created", "stripe", Warning, "`customer.subscription.created`?"),
            ("purchase.paid", "stripe", Warning, "`tallyhook.purchase.paid`?"),
            ("became.setup_intent.succeeded", "stripe", Unknown, "cannot tell"),
            ("became.transfer.success", "paystack", Unknown, "cannot tell"),
        ] {
            let (found, text) = judged(pattern, provider).expect(pattern);
            assert!(found == verdict && text.contains(advice), "{pattern}: {found:?}, {text}");
        }
    }
}
