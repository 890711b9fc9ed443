-- The new tables of format 3. Nobody waits for this.

-- A connected account's sale will give only the plans that name the account. Nothing has been changed yet,
-- so the earlier release goes on while its plans are put right. Only format 2 has this view.
DO $$
DECLARE
    entries text;
BEGIN
    IF to_regclass('tallyhook.all_grants') IS NOT NULL THEN
        SELECT string_agg(DISTINCT format('%s:*:%s to the plan %s', o.source,
            CASE WHEN p.products && ARRAY[g.price_id, o.source || ':' || g.price_id] THEN g.price_id ELSE g.product_id END, g.plan), ', ')
        INTO entries FROM tallyhook.holders o, tallyhook.grants_of(o) g JOIN tallyhook.stored_plans p ON p.name = g.plan
        WHERE o.account <> '' AND (o.livemode OR (SELECT test_mode FROM tallyhook.stored_policy)) AND tallyhook.gives_access(g.state, g.until, now())
            AND NOT p.products && ARRAY(
                SELECT concat_ws(':', o.source, account, id) FROM unnest(ARRAY[o.account, '*']) account, unnest(ARRAY[g.product_id, g.price_id]) id);
    END IF;
    IF entries IS NOT NULL THEN
        RAISE EXCEPTION 'connected accounts'' sales give plans that do not name those accounts, and would stop doing so. With define_plan, add %, '
            'or put an account''s id in place of the *. If they should give nothing, list the plan''s prices instead of its products.', left(entries, 2000);
    END IF;
END $$;

-- It has a row once a live event has been applied.
CREATE TABLE tallyhook.went_live (only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row));
INSERT INTO tallyhook.went_live SELECT WHERE EXISTS (SELECT FROM tallyhook.stored_objects WHERE livemode) OR EXISTS (
    -- These have events and no objects, and no test mode.
    SELECT FROM tallyhook.sources WHERE provider IN ('gocardless', 'standard_webhooks', 'svix') AND last_received_at IS NOT NULL);

-- A role that has none of its level's rights only shares its name with one that was dropped. This
-- comes before the rights are next given out. A new database has no such table yet.
DO $$ BEGIN
    DELETE FROM tallyhook.role_levels WHERE role NOT IN (
        SELECT pg_get_userbyid(grantee) FROM pg_class, aclexplode(relacl) WHERE oid = 'tallyhook.ledger'::regclass);
EXCEPTION WHEN undefined_table THEN
END $$;

-- The destinations and Rust handlers that replicas have had in their configs. While replicas disagree
-- about one, as in a deploy, it has a row for each version.
CREATE TABLE tallyhook.registered_recipients (
    kind text NOT NULL,
    name text NOT NULL,
    version text NOT NULL,
    pattern text NOT NULL,
    livemode boolean,
    sources text[],
    origins text[],
    is_relay boolean NOT NULL,
    is_ordered boolean NOT NULL,
    -- When a running replica last had it.
    attended_at timestamptz NOT NULL DEFAULT now(),
    -- Since when it has been attended without a break.
    attended_since timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (kind, name, version)
) WITH (fillfactor = 50);

-- What only a running replica can know to be wrong. It says so again every few seconds.
CREATE TABLE tallyhook.complaints (
    alert text NOT NULL,
    -- '' if it is about no source.
    source text NOT NULL,
    detail text NOT NULL,
    since timestamptz NOT NULL DEFAULT now(),
    repeated_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (alert, source)
);

-- Refused requests that seem to come from a processor, since the source last accepted one.
CREATE TABLE tallyhook.turned_away (
    source text PRIMARY KEY,
    count bigint NOT NULL,
    reason text NOT NULL,
    first_at timestamptz NOT NULL DEFAULT now(),
    last_at timestamptz NOT NULL
);

-- The account that each source's API key reads.
CREATE TABLE tallyhook.source_keys (
    source text PRIMARY KEY,
    -- Null where the API does not say.
    owner text,
    livemode boolean,
    -- Of the last key that was accepted, with its URL and settings.
    digest text,
    -- A key has found something that a signed webhook reported.
    is_proved boolean NOT NULL DEFAULT false,
    since timestamptz NOT NULL DEFAULT now()
);
INSERT INTO tallyhook.source_keys (source, owner, since)
SELECT source, account, least(since, now()) FROM tallyhook.sources WHERE account IS NOT NULL AND reconcile_every IS NOT NULL;

-- Sources that were seen to have the objects of an older one.
CREATE TABLE tallyhook.overlapping_sources (
    source text PRIMARY KEY,
    older text NOT NULL,
    since timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE tallyhook.former_names (
    name text PRIMARY KEY,
    source text NOT NULL
);

-- The last period for which the processor no longer listed an account's events when we came to read
-- them, and the start of the last backfill that read every list.
CREATE TABLE tallyhook.gaps (
    source text NOT NULL,
    account text NOT NULL,
    missed tstzrange,
    backfilled_at timestamptz,
    PRIMARY KEY (source, account)
);

-- Each item of a subscription, each line of an order, each attempt to pay, each gift, and each of a processor's own lists of features.
-- `access/holding.rs` in the crate of rules says what the columns mean.
CREATE TABLE tallyhook.holdings (
    holder_id text NOT NULL,
    source text NOT NULL,
    holder_kind text NOT NULL,
    account text NOT NULL,
    livemode boolean NOT NULL,
    place integer NOT NULL,
    -- Otherwise it is the transaction whose handlers it is for, and is never committed.
    draft xid8 NOT NULL DEFAULT '0',
    id text NOT NULL,
    created_at timestamptz,
    invoice_id text,
    subscription_id text,
    customer_id text,
    former_customer_ids text[],
    first_merged integer,
    passed_through text[],
    entitlement_ids text[],
    product_id text,
    price_id text,
    quantity bigint,
    state text NOT NULL,
    reason text NOT NULL,
    period_start timestamptz,
    period_end timestamptz,
    ends_at timestamptz,
    failing_since timestamptz,
    paid_until timestamptz,
    silent_since timestamptz,
    cut_off_at timestamptz,
    was_paid boolean NOT NULL DEFAULT false,
    features text[],
    payment_ids text[],
    currency text,
    amount bigint,
    amount_returned bigint,
    attempt_kind text,
    amount_disputed bigint,
    has_fraud_warning boolean NOT NULL DEFAULT false,
    is_guess boolean NOT NULL DEFAULT false,
    lacks_lines boolean NOT NULL DEFAULT false,
    may_recur boolean NOT NULL DEFAULT false,
    watched_price text,
    is_troubled boolean NOT NULL DEFAULT false,
    is_provisional boolean NOT NULL DEFAULT true,
    -- When the API was last asked why its subscription is silent.
    asked_at timestamptz,
    PRIMARY KEY (holder_id, source, holder_kind, account, livemode, place, draft)
);

-- The holders whose rows a transaction sees as its drafts, each as `source id`.
CREATE TABLE tallyhook.drafts (transaction xid8 PRIMARY KEY, holders text[] NOT NULL);

-- Prices whose news has yet to reach all the subscriptions, or all the orders, that watch them.
CREATE TABLE tallyhook.stale_prices (
    source text NOT NULL,
    price_id text NOT NULL,
    for_orders boolean NOT NULL,
    after_id text NOT NULL DEFAULT '',
    PRIMARY KEY (source, price_id, for_orders)
);

-- Where an upgrade's rules gave another answer than the earlier release had.
CREATE TABLE tallyhook.changed_answers (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    at timestamptz NOT NULL DEFAULT now(),
    holder_id text NOT NULL,
    source text NOT NULL,
    id text NOT NULL,
    plan text,
    product_id text,
    price_id text,
    had_access boolean NOT NULL,
    has_access boolean NOT NULL,
    previous_until timestamptz,
    until timestamptz,
    reason text NOT NULL
);

-- The sources whose objects have yet to be read by the policy's new `order_keys`.
CREATE TABLE tallyhook.stale_sales (source text PRIMARY KEY, after_id text NOT NULL DEFAULT '');

-- Each of a shop's orders as it was last announced, or silently remembered.
CREATE TABLE tallyhook.announced_orders (
    number text NOT NULL,
    livemode boolean NOT NULL,
    source text NOT NULL,
    -- Null once no object has the number.
    object jsonb,
    preexisting boolean NOT NULL,
    was_told boolean NOT NULL,
    -- The time for which that is an alert.
    paid_twice tstzrange,
    PRIMARY KEY (number, livemode)
);
CREATE INDEX orders_paid_twice ON tallyhook.announced_orders (upper(paid_twice)) WHERE paid_twice IS NOT NULL;

-- Each time that the processor sent an event which was stored already. These three go with their event's payload.
CREATE TABLE tallyhook.repeat_arrivals (
    event_row bigint NOT NULL,
    number bigint GENERATED ALWAYS AS IDENTITY,
    at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (event_row, number)
);

-- The first webhook of an event that a sweep had found before it.
CREATE TABLE tallyhook.late_webhooks (
    event_row bigint PRIMARY KEY,
    body bytea NOT NULL,
    was_offered boolean NOT NULL DEFAULT false
);
CREATE INDEX webhooks_to_offer ON tallyhook.late_webhooks (event_row) WHERE NOT was_offered;

CREATE TABLE tallyhook.failed_attempts (
    event_row bigint NOT NULL,
    number bigint GENERATED ALWAYS AS IDENTITY,
    at timestamptz NOT NULL DEFAULT clock_timestamp(),
    job_id bigint NOT NULL,
    -- Null for an attempt at the event itself.
    message_id text,
    recipient text,
    -- Null if it is the same as the job's last.
    error text,
    PRIMARY KEY (event_row, number)
);

-- The signing secrets that replicas have, each by a few digits of its hash.
CREATE TABLE tallyhook.secret_uses (
    source text NOT NULL,
    fingerprint text NOT NULL,
    place integer NOT NULL,
    configured_at timestamptz NOT NULL DEFAULT now(),
    last_matched_at timestamptz,
    last_needed_at timestamptz,
    PRIMARY KEY (source, fingerprint)
) WITH (fillfactor = 50);

CREATE TABLE tallyhook.team_members (
    team_id text NOT NULL,
    user_id text NOT NULL,
    -- In order of joining, from 1 and with no gaps.
    place integer NOT NULL,
    joined_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (user_id, team_id)
);
CREATE INDEX members_by_team ON tallyhook.team_members (team_id, place);

-- A row for each id that has had `credits` of its own or been in a `team`. `lock_user` says what it is for.
CREATE TABLE tallyhook.user_locks (
    user_id text NOT NULL,
    purpose text NOT NULL,
    transaction xid8 NOT NULL,
    PRIMARY KEY (user_id, purpose)
) WITH (fillfactor = 70);

-- What each plan's packs have held, from the first time that it had any.
CREATE TABLE tallyhook.pack_versions (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    plan text NOT NULL,
    products text[] NOT NULL,
    credits jsonb NOT NULL,
    lasts interval,
    since timestamptz NOT NULL,
    until timestamptz NOT NULL DEFAULT 'infinity'
);
CREATE INDEX packs_by_product ON tallyhook.pack_versions USING gin (products) WITH (fastupdate = off);

-- How much has been taken from each grant of credits. It belongs to the grant and not to its user, so that
-- giving a purchase to somebody else does not fill it again.
CREATE TABLE tallyhook.credit_uses (
    -- A subscription or an order. For what no payment gives, it is the hash of the user's id, and the source is ''.
    holder_id text NOT NULL,
    name text NOT NULL,
    -- When an allowance's cycle is over, or a gift expires. Otherwise it is 'infinity'.
    ends_at timestamptz NOT NULL,
    source text NOT NULL,
    -- `allowance`, `pack`, `gift` or `overdraft`.
    kind text NOT NULL,
    -- Tells a holder's grants of one kind apart.
    part text NOT NULL,
    used bigint NOT NULL,
    number bigint GENERATED ALWAYS AS IDENTITY UNIQUE,
    -- A gift is derived from nothing, so it is stored here too.
    given bigint NOT NULL DEFAULT 0,
    given_at timestamptz,
    note text,
    PRIMARY KEY (holder_id, name, ends_at, source, kind, part)
) WITH (fillfactor = 70);

CREATE TABLE tallyhook.spends (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    -- These two are null after an erasure.
    user_id text,
    key text,
    name text NOT NULL,
    at timestamptz NOT NULL,
    amount bigint NOT NULL,
    -- Before any adjustment.
    first_amount bigint NOT NULL,
    -- In the order taken: pairs of a number in `credit_uses` and an amount.
    draws bigint[] NOT NULL,
    UNIQUE (user_id, key)
);

-- The UUIDs by which an app store knows users whose own ids are not UUIDs.
CREATE TABLE tallyhook.account_tokens (token text PRIMARY KEY, user_id text NOT NULL UNIQUE);

-- Who is making a checkout for each user now. Others wait until it is done, or has not been renewed.
CREATE TABLE tallyhook.checkout_turns (user_id text PRIMARY KEY, holder text NOT NULL, until timestamptz NOT NULL);

-- These two get their rows before the processor is called, so that a call whose reply is lost is repeated as the same attempt.
CREATE TABLE tallyhook.made_customers (
    user_id text NOT NULL,
    source text NOT NULL,
    livemode boolean NOT NULL,
    attempt uuid NOT NULL DEFAULT gen_random_uuid(),
    -- Only until the customer is made.
    email text,
    customer_id text,
    PRIMARY KEY (user_id, source, livemode)
);
CREATE INDEX made_customers_by_id ON tallyhook.made_customers (customer_id);

CREATE TABLE tallyhook.checkout_links (
    attempt uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    user_id text NOT NULL,
    source text NOT NULL,
    livemode boolean NOT NULL,
    -- A hash of all that was asked for.
    request text NOT NULL,
    -- The plans that it subscribes to, and how many subscriptions to them the user had had.
    plans text[] NOT NULL,
    subscriptions_before bigint NOT NULL,
    id text,
    url text,
    -- When it was last known to be open.
    open_at timestamptz,
    expires_at timestamptz NOT NULL
);
CREATE INDEX links_by_user ON tallyhook.checkout_links (user_id);
CREATE INDEX links_by_expiry ON tallyhook.checkout_links (expires_at);

-- The time for which a user has two subscriptions that are to renew one plan.
CREATE TABLE tallyhook.announced_duplicates (user_id text, plan text, during tstzrange NOT NULL, PRIMARY KEY (user_id, plan));

-- Money that left `unproved` though it differed from the balance: it was converted, or its break was accepted.
CREATE TABLE tallyhook.excused (
    effective_at timestamptz NOT NULL,
    payment_id text NOT NULL,
    source text NOT NULL,
    account text NOT NULL,
    livemode boolean NOT NULL,
    PRIMARY KEY (effective_at, payment_id, source, account, livemode)
);
