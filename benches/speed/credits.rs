//! What a spend costs, beside the two statements that an application would write for it.

use std::time::Instant;

use sqlx::{Connection, PgConnection};

use crate::Bench;
use crate::stand::Stand;

const SPENDS: usize = 3000;
pub const LIMITS_AND_CREDITS: &str = r#"
    SELECT tallyhook.define_plan(name, products, features, limits => '{"projects": 50}', allowance => '{"tokens": 1000000}') FROM tallyhook.plans;
    SELECT tallyhook.define_plan('free', '{}', limits => '{"projects": 3}', allowance => '{"tokens": 1000000}'), tallyhook.set_policy(default_plan => 'free');
    CREATE TABLE balances AS SELECT user_id, 1000000 AS balance FROM users;
    ALTER TABLE balances ADD PRIMARY KEY (user_id);
    CREATE TABLE spends (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, user_id text, key text, amount bigint, at timestamptz, UNIQUE (user_id, key));
    SELECT tallyhook.spend(name, 'tokens', 1) FROM unnest('{novice,veteran}'::text[]) name;
    INSERT INTO tallyhook.spends (user_id, key, name, at, amount, first_amount, draws)
    SELECT user_id, n, name, at, amount, first_amount, draws FROM tallyhook.spends, generate_series(1, 1000000) n WHERE user_id = 'veteran'"#;
const SPEND: &str = "SELECT tallyhook.spend($1, 'tokens', 1, gen_random_uuid()::text)";
const BARE: [&str; 4] = [
    "BEGIN",
    "UPDATE balances SET balance = balance - 1 WHERE user_id = $1 AND balance >= 1",
    "INSERT INTO spends (user_id, key, amount, at) VALUES ($1, gen_random_uuid(), 1, now())",
    "COMMIT",
];

impl Bench {
    pub async fn time_spends(&mut self, stand: &Stand, users: u64) {
        let mut connection = PgConnection::connect(&stand.url).await.unwrap();
        for (name, statements, user) in [
            ("A bare `UPDATE` and `INSERT` in a transaction", &BARE[..], None),
            ("`spend` in a transaction", &["BEGIN", SPEND, "COMMIT"], None),
            ("`spend` by itself", &[SPEND], None),
            ("`spend` for one user", &[SPEND], Some("novice")),
            ("`spend` for one with a million past spends", &[SPEND], Some("veteran")),
        ] {
            let pick = sqlx::query_scalar(
                "SELECT coalesce($1, user_id) FROM users ORDER BY random() LIMIT $2",
            );
            let ids: Vec<String> =
                pick.bind(user).bind(SPENDS as i64).fetch_all(&mut connection).await.unwrap();
            let started = Instant::now();
            for id in &ids {
                for sql in statements {
                    let query = if sql.contains('$') {
                        sqlx::query(*sql).bind(id)
                    } else {
                        sqlx::query(*sql)
                    };
                    query.execute(&mut connection).await.unwrap();
                }
            }
            self.report.add(
                &format!("{name}, {users} users, a second"),
                SPENDS as f64 / started.elapsed().as_secs_f64(),
            );
        }
    }
}
