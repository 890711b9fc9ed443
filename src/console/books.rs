//! The month's books.

use anyhow::{Result, anyhow};
use chrono::Utc;
use serde_json::{Value, json};

use super::queries::{PAGE_ROWS, lists};
use super::visit::{Page, Visit};
use crate::books::report::{Books, Report, Total, first_day};
use crate::db;

pub async fn page(visit: Visit) -> Page {
    let or = |name, usual: String| {
        Some(visit.fields.typed(name)).filter(|text| !text.is_empty()).unwrap_or(usual)
    };
    let (month, timezone) =
        (or("month", Utc::now().format("%Y-%m").to_string()), or("timezone", "UTC".into()));
    let livemode = match visit.fields.text("mode") {
        "" => !lists::has_only_test_money(&visit.admin.pool).await?,
        mode => mode != "test",
    };
    match figures(&visit, &month, &timezone, livemode)
        .await
        .map_err(anyhow::Error::downcast::<db::Error>)
    {
        Ok(values) => visit.render("books", values),
        Err(Ok(error)) => Err(error.into()),
        Err(Err(error)) => {
            let values = json!({"month": month, "timezone": timezone, "livemode": livemode});
            visit.complain("books", values, &format!("That cannot be reported: {error}."))
        }
    }
}

async fn figures(visit: &Visit, month: &str, timezone: &str, livemode: bool) -> Result<Value> {
    let (asker, day) = (visit.asker(), first_day(month).map_err(|advice| anyhow!(advice))?);
    let report = Report::open(asker.pool, day, timezone, livemode).await?;
    let mut books = Books::read(&report).await?;
    books.notes.sort_by_key(|note| !note.is_a_difference());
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
    let row = |total: &Total| json!({"total": total, "figures": total.figures(), "balances": total.opening_and_closing()});
    let totals = Vec::from_iter(books.totals.iter().chain(&books.by_currency()).map(row));
    let notes = Vec::from_iter(
        books
            .notes
            .iter()
            .map(|note| json!({"note": note, "is_a_difference": note.is_a_difference()})),
    );
    Ok(json!({
        "month": books.month, "timezone": books.timezone, "livemode": livemode, "verdict": books.verdict,
        "totals": asker.page_of("totals", PAGE_ROWS, &sql, &totals), "notes": asker.page_of("notes", PAGE_ROWS, "", &notes),
        "payouts": payouts, "breaks": breaks,
    }))
}
