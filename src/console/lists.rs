//! Plans, recipients, the audit log and the uncertain rows.

use serde_json::json;

use super::queries::lists;
use super::visit::{Page, Visit};

pub async fn plans(visit: Visit) -> Page {
    let [plans, policy, gifts, loose_ends] = lists::plans(&visit.asker()).await?;
    visit.render(
        "plans",
        json!({"plans": plans, "policy": policy, "gifts": gifts, "loose_ends": loose_ends}),
    )
}

pub async fn recipients(visit: Visit) -> Page {
    visit.render("recipients", json!({"recipients": lists::recipients(&visit.asker()).await?}))
}

pub async fn audit(visit: Visit) -> Page {
    let [summary, audit] =
        lists::audit(&visit.asker(), visit.fields.text("action"), &visit.fields.typed("q")).await?;
    visit.render("audit", json!({"summary": summary, "audit": audit}))
}

pub async fn uncertain(visit: Visit) -> Page {
    visit.render(
        "uncertain",
        json!({"objects": lists::uncertain(&visit.asker(), visit.fields.text("source")).await?}),
    )
}
