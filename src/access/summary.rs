//! All that one user has, as `summary.sql` gives it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sqlx::query;
use utoipa::ToSchema;

use crate::db::Query;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Question {
    pub user_id: String,
    /// A plan, feature or product.
    pub name: Option<String>,
}

#[derive(Clone, Deserialize, Serialize, ToSchema)]
pub struct Summary {
    /// Each thing that gives the user access.
    access: Vec<Grant>,
    /// Every limit that any plan has, by name.
    limits: BTreeMap<String, Limit>,
    /// Every balance, by name.
    credits: BTreeMap<String, i64>,
    /// With `for`: whether the user has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub allowed: Option<bool>,
}

#[derive(Clone, Deserialize, Serialize, ToSchema)]
#[serde(untagged)]
enum Limit {
    #[schema(value_type = f64)]
    Count(serde_json::Number),
    Unlimited(Unlimited),
}

#[derive(Clone, Deserialize, Serialize, ToSchema)]
enum Unlimited {
    #[serde(rename = "unlimited", alias = "Infinity")]
    Unlimited,
}

/// A row of `tallyhook.access`.
#[derive(Clone, Deserialize, Serialize, ToSchema)]
struct Grant {
    /// A team's id, if it comes from a team.
    user_id: String,
    plan: Option<String>,
    features: Vec<String>,
    product_id: Option<String>,
    price_id: Option<String>,
    quantity: Option<i64>,
    /// `trial`, `active`, `leaving`, `grace`, `paused`, `owned`, `given` or `default`.
    state: String,
    /// When it ends. It is null while a subscription renews.
    #[schema(format = DateTime)]
    until: Option<String>,
    uncertain: bool,
    source: Option<String>,
    account: Option<String>,
    livemode: bool,
    customer_id: Option<String>,
    /// `subscription`, `purchase`, `gift` or `default`.
    kind: String,
    id: String,
    #[schema(format = DateTime)]
    period_start: Option<String>,
    #[schema(format = DateTime)]
    period_end: Option<String>,
    #[schema(format = DateTime)]
    cut_off_at: Option<String>,
    reason: String,
}

/// Gives a `Summary` for each question, in their order.
pub fn ask<'a>(questions: impl IntoIterator<Item = &'a Question>) -> Query<'static> {
    let (users, names): (Vec<_>, Vec<_>) =
        questions.into_iter().map(|one| (one.user_id.as_str(), one.name.as_deref())).unzip();
    query("SELECT * FROM tallyhook.access_summaries($1, $2)").bind(users).bind(names)
}
