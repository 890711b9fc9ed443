-- What never arrived: the reconciler's cursors, its work lists and its findings.

-- Connected accounts that have sent an event. The sweeps cover each.
CREATE TABLE tallyhook.accounts (
    source text NOT NULL,
    account text NOT NULL,
    -- What the processor wants to be told when acting for it, if more than its id.
    context text,
    -- When the API last called it disconnected.
    gone_at timestamptz,
    PRIMARY KEY (source, account)
);

CREATE TABLE tallyhook.sweeps (
    source text NOT NULL,
    account text NOT NULL,
    sweep text NOT NULL CHECK (sweep IN ('events', 'objects', 'backfill')),
    cursor jsonb NOT NULL,
    PRIMARY KEY (source, account, sweep)
);

-- The objects that the running object sweep has yet to see.
CREATE TABLE tallyhook.unchecked (
    source text NOT NULL,
    account text NOT NULL,
    id text NOT NULL,
    kind text NOT NULL,
    livemode boolean NOT NULL,
    PRIMARY KEY (source, account, id, kind, livemode)
);

-- Objects to read from the API: one row each, however many ask.
CREATE TABLE tallyhook.fetches (
    source text NOT NULL,
    account text NOT NULL,
    id text NOT NULL,
    kind text,
    path text,
    livemode boolean,
    due_at timestamptz NOT NULL,
    -- Rises with each request, so that one made during a fetch is not lost with it.
    requests bigint NOT NULL DEFAULT 1,
    -- Not needed if more events settle the row first.
    if_uncertain boolean NOT NULL,
    attempts integer NOT NULL DEFAULT 0,
    last_error text,
    PRIMARY KEY (source, account, id)
);
CREATE INDEX fetches_due ON tallyhook.fetches (source, due_at);

CREATE TABLE tallyhook.api_reads (
    source text NOT NULL,
    day date NOT NULL,
    reads bigint NOT NULL,
    connected_reads bigint NOT NULL,
    PRIMARY KEY (source, day)
);

CREATE TABLE tallyhook.drift (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    source text NOT NULL,
    account text,
    livemode boolean NOT NULL,
    kind text NOT NULL,
    object_id text NOT NULL,
    before jsonb,
    after jsonb NOT NULL,
    found_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX drift_by_object ON tallyhook.drift (object_id);
