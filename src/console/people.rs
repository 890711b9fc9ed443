//! The page about a person, or about one object.

use serde_json::{Value, json};

use super::queries::letters;
use super::queries::people::{self, MATCHES_MAX, Who};
use super::render::Problem;
use super::visit::{Page, Visit, bad_request};

pub async fn search(visit: Visit) -> Page {
    let text = &visit.fields.person("q");
    if text.is_empty() {
        return visit.render("search", json!({"recent": people::recent(&visit.asker()).await?}));
    }
    let (asker, who) = (visit.asker(), Who { text, source: "", kind: "" });
    let matches = people::matches(&asker, who).await?;
    let is_too_many =
        matches.rows.first().is_some_and(|row| row["meant"].as_i64() > Some(MATCHES_MAX));
    let mut values =
        if is_too_many { json!({"matches_max": MATCHES_MAX}) } else { person(&visit, who).await? };
    (values["matches"], values["q"]) = (json!(matches), json!(text));
    values["has_unread_failures"] = json!(people::has_unread_failures(asker.pool).await?);
    values["done"] = json!(letters::report(asker.pool, visit.fields.text("done")).await?);
    visit.render("search", values)
}

pub async fn object(visit: Visit) -> Page {
    let who = Who {
        text: visit.fields.text("id"),
        source: visit.fields.text("source"),
        kind: visit.fields.text("kind"),
    };
    if who.text.is_empty() || who.source.is_empty() {
        return Err(bad_request(
            "This page needs a `source` and an `id`. Search for the id under Customers.",
        ));
    }
    let mut values = person(&visit, who).await?;
    let (states, drift) = people::object(&visit.asker(), who).await?;
    (values["states"], values["drift"]) = (json!(states), json!(drift));
    visit.render("object", values)
}

async fn person(visit: &Visit, who: Who<'_>) -> Result<Value, Problem> {
    Ok(json!(people::person(&visit.asker(), who).await?))
}
