//! Plans, recipients, the month's books, the audit log and the uncertain rows.

use axum::http::StatusCode;
use chrono::Utc;
use serde_json::json;

use super::queries::{PAGE_ROWS, lists};
use super::render::Problem;
use super::visit::{Page, Visit, bad_request};
use crate::books::report::{Books, Report, first_day};
use crate::db;

pub async fn plans(visit: Visit) -> Page {
    let [plans, policy, gifts, unclaimed] = lists::plans(&visit.asker()).await?;
    visit.render(
        "plans",
        json!({"plans": plans, "policy": policy, "gifts": gifts, "unclaimed": unclaimed}),
    )
}

pub async fn recipients(visit: Visit) -> Page {
    visit.render("recipients", json!({"recipients": lists::recipients(&visit.asker()).await?}))
}

pub async fn audit(visit: Visit) -> Page {
    visit.render("audit", json!({"audit": lists::audit(&visit.asker()).await?}))
}

pub async fn uncertain(visit: Visit) -> Page {
    visit.render(
        "uncertain",
        json!({"objects": lists::uncertain(&visit.asker(), visit.fields.text("source")).await?}),
    )
}

pub async fn books(visit: Visit) -> Page {
    let or = |name, usual: String| {
        Some(visit.fields.typed(name)).filter(|text| !text.is_empty()).unwrap_or(usual)
    };
    let (month, timezone) =
        (or("month", Utc::now().format("%Y-%m").to_string()), or("timezone", "UTC".into()));
    let day =
        first_day(&month).map_err(|advice| bad_request(format!("That is no month: {advice}.")))?;
    let (asker, livemode) = (visit.asker(), visit.fields.text("mode") != "test");
    let report = Report::open(asker.pool, day, &timezone, livemode).await.map_err(problem)?;
    let books = Books::read(&report).await.map_err(problem)?;
    let (from, to) = (report.scope.month.from.to_rfc3339(), report.scope.month.to.to_rfc3339());
    let [payouts, breaks] = lists::payouts_and_breaks(&asker, &from, &to, livemode).await?;
    // Where the balance has not been read, the report falls back on the ledger.
    let in_month = format!(
        "WHERE effective_at >= '{from}' AND effective_at < '{to}' AND livemode = {livemode}"
    );
    let sql = format!(
        "SELECT source, account, currency, category, sum(gross) AS gross, sum(fee) AS fee, sum(tax) AS tax\n\
         FROM tallyhook.balance_entries {in_month} GROUP BY 1, 2, 3, 4;\n\n\
         SELECT source, account, currency, kind, sum(amount) FROM tallyhook.ledger\n{in_month} GROUP BY 1, 2, 3, 4;"
    );
    let totals = Vec::from_iter(
        books.totals.iter().map(|total| json!({"total": total, "figures": total.figures()})),
    );
    let values = json!({
        "month": books.month, "timezone": books.timezone, "livemode": livemode,
        "totals": asker.page_of("totals", PAGE_ROWS, &sql, &totals),
        "notes": asker.page_of("notes", PAGE_ROWS, "", &books.notes),
        "payouts": payouts, "breaks": breaks,
    });
    visit.render("books", values)
}

fn problem(error: anyhow::Error) -> Problem {
    match error.downcast::<db::Error>() {
        Ok(error) => error.into(),
        Err(error) => {
            Problem(StatusCode::BAD_REQUEST, format!("That cannot be reported: {error}."))
        }
    }
}
