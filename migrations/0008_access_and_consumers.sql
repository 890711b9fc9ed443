-- What each user may do, who consumes messages, and alerts. No table is rewritten.

-- A copy of `memory -> 'standing'`, for the indexes that find the few rows that bear on access.
ALTER TABLE tallyhook.stored_objects ADD standing text;

CREATE TABLE tallyhook.stored_policy (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    user_keys text[] NOT NULL DEFAULT '{metadata.user_id}',
    grace interval NOT NULL DEFAULT '7 days',
    test_mode boolean NOT NULL DEFAULT false,
    -- There is a plan, or somebody has asked for its messages. Until then, no work is done for them.
    announcing boolean NOT NULL DEFAULT false,
    -- Workers that were under way when it began left no notices, so everything is looked at once more
    -- when the transactions before `recheck_after` have ended.
    must_recheck boolean NOT NULL DEFAULT false,
    recheck_after xid8
);
INSERT INTO tallyhook.stored_policy DEFAULT VALUES;

CREATE TABLE tallyhook.stored_plans (
    name text PRIMARY KEY,
    products text[] NOT NULL,
    features text[] NOT NULL,
    grace interval,
    lasts interval
);
CREATE INDEX plans_by_product ON tallyhook.stored_plans USING gin (products) WITH (fastupdate = off);

-- A gift outlives its plan, and counts again if the plan is defined again.
CREATE TABLE tallyhook.gifts (
    user_id text NOT NULL,
    plan text NOT NULL,
    until timestamptz,
    PRIMARY KEY (user_id, plan)
);

-- Each value that may say whose an object is. Every key is kept, whatever the policy reads today,
-- so that a change of policy applies to the past at once.
CREATE TABLE tallyhook.user_claims (
    id text NOT NULL,
    source text NOT NULL,
    -- `customer`, `subscription` or `order`.
    kind text NOT NULL,
    -- `link`, `reference` or `metadata.NAME`. A link holds in every account and mode.
    key text NOT NULL,
    -- The checkout that says this of an object that it made. Otherwise ''.
    checkout_id text NOT NULL,
    account text NOT NULL,
    livemode boolean NOT NULL,
    user_id text NOT NULL,
    PRIMARY KEY (id, source, kind, key, checkout_id, account, livemode)
);
-- As expressions, these columns cannot lead a look-up to walk the primary key instead.
CREATE INDEX claims_by_user ON tallyhook.user_claims ((key || ''), user_id);
CREATE INDEX claims_by_checkout ON tallyhook.user_claims (nullif(checkout_id, '')) WHERE nullif(checkout_id, '') IS NOT NULL;

-- A subscription as each event showed it, stale ones included. Retention leaves these alone.
CREATE TABLE tallyhook.sightings (
    subscription_id text NOT NULL,
    at timestamptz NOT NULL,
    -- 0 if it was taken from the subscription's row, because its events were gone.
    event_row bigint NOT NULL,
    source text NOT NULL,
    account text NOT NULL,
    livemode boolean NOT NULL,
    -- The columns of `subscription_history`.
    terms jsonb NOT NULL,
    standing text,
    period_end timestamptz,
    -- The rest is what the event says about its place among others of the same time.
    is_first boolean NOT NULL,
    serial text,
    previous_terms jsonb,
    previous_standing text,
    PRIMARY KEY (subscription_id, at, event_row, source)
);

-- Something changed that may call for a `tallyhook.*` message. Rows are only added and deleted, so
-- no writer waits for another.
CREATE TABLE tallyhook.notices (
    number bigint GENERATED ALWAYS AS IDENTITY,
    -- The change is only to be remembered: it comes from an import, a rebuild, a plan or the policy.
    silent boolean NOT NULL DEFAULT false,
    source text NOT NULL DEFAULT '',
    -- An object's kind, `order`, or `user`.
    kind text NOT NULL,
    id text NOT NULL,
    became_paid boolean NOT NULL DEFAULT false,
    origin text NOT NULL DEFAULT 'sql',
    event_id text NOT NULL DEFAULT '',
    occurred_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (silent, number)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 20000, vacuum_index_cleanup = on);

-- The next three hold what was last announced, or silently remembered. News is what differs from them.
CREATE TABLE tallyhook.announced_holders (
    -- A checkout that has an invoice goes by the invoice's id.
    id text NOT NULL,
    source text NOT NULL,
    account text NOT NULL,
    livemode boolean NOT NULL,
    is_order boolean NOT NULL,
    user_id text,
    -- The order was seen to become paid, so each of its lines is owed a `tallyhook.purchase.paid`.
    became_paid boolean NOT NULL,
    -- Set while that waits for the lines to be fetched.
    due_at timestamptz,
    -- Set while it gives a plan to nobody.
    unclaimed tstzrange,
    PRIMARY KEY (id, source, account, livemode, is_order)
);
CREATE INDEX holders_unclaimed ON tallyhook.announced_holders (upper(unclaimed)) WHERE unclaimed IS NOT NULL;
CREATE INDEX holders_due ON tallyhook.announced_holders (due_at) WHERE due_at IS NOT NULL;

CREATE TABLE tallyhook.announced_purchases (
    id text NOT NULL,
    source text NOT NULL,
    account text NOT NULL,
    livemode boolean NOT NULL,
    user_id text,
    status text NOT NULL,
    amount_returned bigint NOT NULL,
    -- Its product, quantity and amount, which change if a guess is followed by the real lines.
    sold jsonb NOT NULL,
    paid_was_sent boolean NOT NULL,
    PRIMARY KEY (id, source, account, livemode)
);

CREATE TABLE tallyhook.announced_access (
    user_id text NOT NULL,
    plan text NOT NULL,
    object jsonb NOT NULL,
    -- When the clock next changes it.
    due_at timestamptz,
    source text,
    account text,
    livemode boolean NOT NULL,
    PRIMARY KEY (user_id, plan)
);
CREATE INDEX access_due ON tallyhook.announced_access (due_at) WHERE due_at IS NOT NULL;

-- Messages that are not yet addressed. Only a server knows its destinations and Rust handlers.
-- Each is then stored with the negative of its number as `event_row`, since it has no event.
CREATE TABLE tallyhook.announcements (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    head jsonb NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 20000, vacuum_index_cleanup = on);

-- Erased users whose id is still in messages that have to go out first.
CREATE TABLE tallyhook.departing_users (
    user_id text PRIMARY KEY,
    -- Also the `occurred_at` of the erasure's notices.
    erased_at timestamptz NOT NULL
);

ALTER TABLE tallyhook.handlers
    ADD after_commit boolean NOT NULL DEFAULT false,
    ADD livemode boolean,
    ADD source text;

CREATE TABLE tallyhook.stored_queues (
    name text PRIMARY KEY,
    pattern text NOT NULL,
    livemode boolean,
    source text
);

-- The destinations and Rust handlers of the worker that started last, for SQL to send them the past.
CREATE TABLE tallyhook.configured_recipients (
    kind text NOT NULL,
    name text NOT NULL,
    pattern text NOT NULL,
    livemode boolean,
    sources text[],
    origins text[],
    is_relay boolean NOT NULL,
    is_ordered boolean NOT NULL,
    PRIMARY KEY (kind, name)
);

-- That worker's `[worker]` settings, for `claim` and `nack`.
CREATE TABLE tallyhook.retry_policy (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    max_attempts bigint NOT NULL DEFAULT 12,
    retry_base interval NOT NULL DEFAULT '2 seconds',
    retry_max interval NOT NULL DEFAULT '1 hour'
);
INSERT INTO tallyhook.retry_policy DEFAULT VALUES;

ALTER TABLE tallyhook.outbox
    ADD queue text,
    -- Rows with one subject go out in order. It stands for a recipient and an object or a user.
    ADD subject uuid,
    -- A later message of its subject went out while this one was dead.
    ADD is_passed boolean NOT NULL DEFAULT false,
    DROP CONSTRAINT one_recipient,
    -- Every row met the old constraint, so none need be read.
    ADD CONSTRAINT one_recipient CHECK (num_nonnulls(destination, handler, queue) = 1) NOT VALID;
ALTER TABLE tallyhook.dead_letters ADD queue text;

-- When each source was first and last in a running server's config.
CREATE TABLE tallyhook.served_sources (
    source text PRIMARY KEY,
    first_at timestamptz NOT NULL DEFAULT now(),
    last_at timestamptz NOT NULL DEFAULT now()
);

-- By the minute: requests that were refused for a reason, and the `live` and `test` events that were applied.
CREATE TABLE tallyhook.tallies (
    minute timestamptz NOT NULL,
    source text NOT NULL,
    what text NOT NULL,
    count bigint NOT NULL,
    PRIMARY KEY (minute, source, what)
) WITH (fillfactor = 70);

-- What `set_alert` has changed. The defaults are in the view `alert_thresholds`.
CREATE TABLE tallyhook.changed_thresholds (
    name text PRIMARY KEY,
    at_least bigint,
    duration interval,
    enabled boolean
);

-- The alerts that have been announced as raised. '' stands for no source, or no recipient.
CREATE TABLE tallyhook.raised_alerts (
    name text NOT NULL,
    source text NOT NULL,
    recipient text NOT NULL,
    since timestamptz NOT NULL,
    detail text NOT NULL,
    PRIMARY KEY (name, source, recipient)
);

-- Handlers and queues that were removed lately. A worker that was under way may still write for them.
CREATE TABLE tallyhook.removed_recipients (
    kind text NOT NULL,
    name text NOT NULL,
    removed_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (kind, name)
);
