//! What support may put right: a form, then what it will do, then the action.

use std::collections::BTreeMap;

use axum::body::Bytes;
use axum::response::{IntoResponse, Redirect};
use chrono::{NaiveDate, Utc};
use serde_json::{Value, json};

use super::queries::corrections::{self, Correction};
use super::render::Problem;
use super::visit::{Fields, NOTE_CHARS_MAX, Page, Visit, bad_request, new_form_id};

/// The SQLSTATEs of a wrong argument, or of something that is not there.
const REFUSALS: [&str; 2] = ["22", "P0"];

fn correction(fields: &Fields) -> Result<(&'static Correction, Vec<String>), Problem> {
    let correction = Correction::named(fields.text("action"))
        .ok_or(bad_request("There is no such correction."))?;
    Ok((correction, correction.fields.iter().map(|name| fields.typed(name)).collect()))
}

pub async fn form(visit: Visit) -> Page {
    let (correction, arguments) = correction(&visit.fields)?;
    let mut values = values(&visit).await?;
    if visit.fields.has("note") {
        if let Some(complaint) = complaint(&visit, None).await? {
            return visit.complain("correct", values, &complaint);
        }
        (values["form_id"], values["sql"]) =
            (json!(new_form_id()), json!(correction.written_out(&arguments)));
    }
    visit.render("correct", values)
}

pub async fn confirm(visit: Visit, body: Bytes) -> Page {
    let visit = Visit { fields: Fields::parse(&body), ..visit };
    visit.visitor.check_action(visit.fields.text("form_key"))?;
    let form_id = visit.fields.form_id();
    if let Some(complaint) = complaint(&visit, Some(&form_id)).await? {
        return visit.complain("correct", values(&visit).await?, &complaint);
    }
    let mut query = url::form_urlencoded::Serializer::new(String::new());
    query.extend_pairs([("q", visit.fields.typed("user_id")), ("done", form_id)]);
    Ok(Redirect::to(&format!("/objects?{}", query.finish())).into_response())
}

async fn values(visit: &Visit) -> Result<Value, Problem> {
    let (correction, arguments) = correction(&visit.fields)?;
    let mut values = corrections::context(&visit.asker(), &visit.fields.typed("user_id")).await?;
    let fields = Vec::from_iter(correction.fields.iter().zip(&arguments));
    (values["fields"], values["value"]) = (json!(fields), json!(BTreeMap::from_iter(fields)));
    Ok(values)
}

/// Makes the correction, which is kept only if its form is given. So the review refuses just what the action would.
async fn complaint(visit: &Visit, form_id: Option<&str>) -> Result<Option<String>, Problem> {
    let ((correction, arguments), note) = (correction(&visit.fields)?, visit.fields.typed("note"));
    if !visit.visitor.may_act {
        return Ok(Some("The read token cannot change anything.".into()));
    } else if !(1..=NOTE_CHARS_MAX).contains(&note.chars().count()) {
        return Ok(Some(format!(
            "Say why, in a note of up to {NOTE_CHARS_MAX} characters. Nothing was done."
        )));
    }
    if visit
        .fields
        .typed("until")
        .parse::<NaiveDate>()
        .is_ok_and(|day| day < Utc::now().date_naive())
    {
        return Ok(Some("Nothing was done: that day has passed.".into()));
    }
    match correction.make(&visit.admin.pool, &arguments, &note, &visit.visitor.via, form_id).await {
        Err(error) if error.is(&REFUSALS) => {
            Ok(Some(format!("Nothing was done: {}.", error.message().unwrap_or_default())))
        }
        made => Ok(made.map(|()| None)?),
    }
}
