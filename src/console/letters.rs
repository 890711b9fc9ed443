//! Dead letters: by error, then what a form will close, then the action.

use axum::body::Bytes;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Redirect};
use serde_json::json;

use super::queries::letters::{self, Choice, Form};
use super::render::Problem;
use super::visit::{Fields, NOTE_CHARS_MAX, Page, Visit, bad_request, new_form_id};
use crate::health::operations::Action;

fn action(fields: &Fields) -> Result<Action, Problem> {
    serde_json::from_value(json!(fields.text("action")))
        .map_err(|_| bad_request("The action is replay or resolve."))
}

/// The letters that a page is about.
fn shown(fields: &Fields) -> Result<Choice<'_>, Problem> {
    Ok(Choice {
        source: fields.text("source"),
        failed_in: fields.text("failed_in"),
        error: fields.text("error"),
        ids: String::new(),
        up_to: fields.number::<i64>("up_to")?.map(|id| id.to_string()).unwrap_or_default(),
    })
}

/// Those that an action is about: all that have one `error`, or `all` that are shown, or else each that has an `id`.
fn chosen(fields: &Fields) -> Result<Choice<'_>, Problem> {
    let mut choice = shown(fields)?;
    if choice.error.is_empty() && !fields.has("all") {
        let ids = fields.all("id").filter(|id| id.parse::<i64>().is_ok());
        choice.ids = format!("{{{}}}", Vec::from_iter(ids).join(","));
    }
    Ok(choice)
}

pub async fn list(visit: Visit) -> Page {
    let (asker, choice) = (visit.asker(), shown(&visit.fields)?);
    if !choice.error.is_empty() {
        return visit.render("group", json!({"letters": letters::list(&asker, &choice).await?}));
    }
    let done = match visit.fields.text("done") {
        "" => None,
        form_id => letters::report(asker.pool, form_id).await?,
    };
    visit
        .render("letters", json!({"groups": letters::groups(&asker, &choice).await?, "done": done}))
}

pub async fn review(visit: Visit) -> Page {
    show_form(&visit, None).await
}

async fn show_form(visit: &Visit, complaint: Option<&str>) -> Page {
    let (fields, mut choice) = (&visit.fields, chosen(&visit.fields)?);
    let (action, groups) = (action(fields)?, letters::groups(&visit.asker(), &choice).await?);
    choice.up_to = groups.rows.first().map_or(choice.up_to, |row| row["last_id"].to_string());
    let kept = fields
        .0
        .iter()
        .filter(|(name, _)| ["source", "failed_in", "error", "all", "id"].contains(&name.as_str()));
    let values = json!({
        "action": action, "groups": groups, "complaint": complaint, "kept": Vec::from_iter(kept),
        "form_id": new_form_id(), "sql": choice.closing_sql(fields.text("action")),
    });
    visit.render("review", values)
}

pub async fn close(visit: Visit, body: Bytes) -> Page {
    let visit = Visit { fields: Fields::parse(&body), ..visit };
    let Visit { admin, visitor, fields } = &visit;
    visitor.check_action(fields.text("form_key"))?;
    let action = match action(fields)? {
        Action::Replay if fields.has("even_if_overtaken") => Action::ReplayEvenIfOvertaken,
        action => action,
    };
    let note = fields.typed("note");
    // A program may leave the note out. A form always has one.
    let complaint = match note.chars().count() {
        0 if action == Action::Resolve && fields.has("note") => {
            Some("Say why, in the note. Nothing was resolved.")
        }
        count if count > NOTE_CHARS_MAX && visitor.form_key.is_some() => {
            Some("The note is too long. Nothing was done.")
        }
        _ => None,
    };
    if complaint.is_some() {
        return Ok((StatusCode::BAD_REQUEST, show_form(&visit, complaint).await?).into_response());
    }
    let id = &fields.form_id();
    let form =
        Form { id, action, note: Some(&*note).filter(|note| !note.is_empty()), via: &visitor.via };
    letters::close(&admin.pool, &chosen(fields)?, form).await?;
    Ok(Redirect::to(&format!("/dead-letters?done={id}")).into_response())
}
