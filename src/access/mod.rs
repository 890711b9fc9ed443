//! Asking what a user may do, and writing what that is worked out from: claims, sightings and holdings.

pub mod announcer;
pub mod history;
pub mod holdings;
mod notices;
pub mod review;
pub mod summary;

use serde_json::json;
use sqlx::query;
use sqlx::types::Json;

use crate::billing::{Claims, Key, Writes};
use crate::db::rows::{json_text, row};
use crate::db::{Merged, Pool, Result, Tx};

/// Counting the old claims has them deleted before the new ones go in.
pub const REPLACE_CLAIMS: &str = "
    unclaimed AS (
        DELETE FROM tallyhook.user_claims WHERE ctid = ANY (ARRAY(
            SELECT c.ctid
            FROM json_to_recordset($1::text::json) AS o(id text, source text, account text, livemode boolean, kind text), LATERAL (
                SELECT ctid, * FROM tallyhook.user_claims WHERE id = o.id AND kind = o.kind AND checkout_id = '' AND key <> 'link'
                UNION ALL
                SELECT ctid, * FROM tallyhook.user_claims WHERE nullif(checkout_id, '') = o.id
                OFFSET 0
            ) c
            WHERE (c.source, c.account, c.livemode) = (o.source, o.account, o.livemode)))
        RETURNING 1
    ), claimed AS (
        INSERT INTO tallyhook.user_claims
        SELECT t.id, o.source, t.kind, c.key, t.checkout_id, o.account, o.livemode, c.user_id
        FROM json_to_recordset($1::text::json) AS o(source text, account text, livemode boolean, claims jsonb),
            LATERAL (
                SELECT * FROM tallyhook.user_ids_in(claims ->> 'reference', claims -> 'metadata')
                UNION ALL SELECT 'app_user', tallyhook.user_with_token(claims ->> 'user_id') WHERE tallyhook.fault_in_name(claims ->> 'user_id') IS NULL
            ) c,
            jsonb_to_recordset(claims -> 'targets') AS t(id text, kind text, checkout_id text)
        WHERE (SELECT count(*) FROM unclaimed) >= 0
        ON CONFLICT DO NOTHING RETURNING 1
    )";

pub fn save(merged: &mut Merged, writes: &Writes) {
    let Writes { claims, sightings, .. } = writes;
    if !claims.is_empty() {
        let replaced = claims.iter().map(|(key, claims)| {
            json!({
                "id": key.id, "source": key.source, "account": key.account, "livemode": key.livemode,
                "kind": Claims::kind_for(&key.kind), "claims": claims,
            })
        });
        merged.with(REPLACE_CLAIMS).bind(json_text(&Vec::from_iter(replaced)));
        merged.select("(SELECT count(*) FROM claimed)");
    }
    history::save(merged, sightings);
}

row! {
    /// A row of `tallyhook.missing_parts`.
    #[derive(Clone)]
    pub struct MissingPart {
        /// The checkout's.
        pub key: Json<Key>,
        pub kind: String,
        pub id: String,
        pub is_vital: bool,
        pub has_plans: bool,
    }
}

pub async fn missing_parts(tx: &mut Tx<'_>, keys: &[&Key]) -> Result<Vec<MissingPart>> {
    let select = query(
        "SELECT to_jsonb(k) AS key, part.*, EXISTS (SELECT FROM tallyhook.stored_plans) AS has_plans
         FROM jsonb_to_recordset($1) AS k(source text, account text, livemode boolean, kind text, id text),
             tallyhook.missing_parts(k.source, k.account, k.livemode, k.id) part",
    );
    tx.rows(select.bind(Json(keys))).await
}

/// What is wrong with the plans, the policy or the roles, each with its subject.
pub async fn mistakes(pool: &Pool) -> Result<Vec<(String, String)>> {
    pool.rows(query("SELECT subject, finding FROM tallyhook.access_mistakes ORDER BY 1, 2")).await
}

/// Each plan, product and source, where a plan names a source that the database does not have.
pub async fn misnamed_products(pool: &Pool) -> Result<Vec<(String, String, String)>> {
    pool.rows(query("SELECT plan, product, source FROM tallyhook.misnamed_products ORDER BY 1, 2"))
        .await
}
