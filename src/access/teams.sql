-- A team is a user id that pays. Its members have its plans.

-- A waiter for an advisory lock keeps its old snapshot, and under REPEATABLE READ would act on that. One that waits for a
-- row that was changed fails instead, to be retried. One change is enough for a whole transaction.
CREATE OR REPLACE FUNCTION tallyhook.lock_user(of_user text, of_purpose text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO tallyhook.user_locks AS l VALUES (of_user, of_purpose, pg_current_xact_id())
    ON CONFLICT (user_id, purpose) DO UPDATE SET transaction = excluded.transaction WHERE l.transaction <> excluded.transaction;
END $$;

-- How many times a grant counts. A pass's quantity has become time, and it counts once its turn has come.
CREATE OR REPLACE FUNCTION tallyhook.units(quantity bigint, pass_length interval, paid_at timestamptz, starts_at timestamptz, at timestamptz)
RETURNS numeric LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN CASE WHEN pass_length IS NULL THEN greatest(coalesce(quantity, 1), 0) WHEN starts_at > greatest(paid_at, at) THEN 0 ELSE 1 END;

CREATE OR REPLACE FUNCTION tallyhook.seats(of_team text, of_plan text, at timestamptz) RETURNS numeric LANGUAGE plpgsql STABLE PARALLEL SAFE AS $$
BEGIN
    RETURN sum(tallyhook.units(quantity, pass_length, period_start, starts_at, at)) FROM tallyhook.timed_by_user
    WHERE user_id = of_team AND plan = of_plan AND is_counted AND tallyhook.gives_access(state, least(ends_at, was_cut_off_at), at);
END $$;

-- A user's own grants, and those of their teams in which they have a seat or need none.
CREATE OR REPLACE FUNCTION tallyhook.grants_of_user(of_user text, at timestamptz) RETURNS SETOF tallyhook.timed_by_user
LANGUAGE sql STABLE PARALLEL SAFE ROWS 2 AS $$
    SELECT g.* FROM (
        SELECT of_user, NULL::integer UNION ALL SELECT team_id, place FROM tallyhook.team_members WHERE user_id = of_user
    ) payer(id, place), LATERAL (SELECT * FROM tallyhook.timed_by_user WHERE user_id = payer.id OFFSET 0) g
    WHERE is_counted AND CASE WHEN payer.place IS NOT NULL AND per_seat THEN payer.place <= tallyhook.seats(payer.id, plan, at) ELSE true END
$$;

-- How many members are seated: as many as its plans have seats, or all of them if no plan of its is sold by the seat.
CREATE OR REPLACE FUNCTION tallyhook.seats_of_team(of_team text) RETURNS numeric LANGUAGE plpgsql STABLE PARALLEL SAFE
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_indexscan = off SET enable_bitmapscan = on
SET jit = off SET max_parallel_workers_per_gather = 0 SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN coalesce(max(CASE WHEN per_seat THEN tallyhook.seats(of_team, plan, now()) END), CASE count(*) WHEN 0 THEN 0 ELSE 'Infinity'::numeric END)
    FROM tallyhook.timed_by_user
    WHERE user_id = of_team AND plan IS NOT NULL AND is_counted AND tallyhook.gives_access(state, least(ends_at, was_cut_off_at), now());
END $$;

CREATE OR REPLACE VIEW tallyhook.members AS
SELECT team_id, user_id, joined_at, place, place <= tallyhook.seats_of_team(team_id) AS seated FROM tallyhook.team_members;

CREATE OR REPLACE FUNCTION tallyhook.add_member(team_id text, user_id text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    team constant text := team_id;
    member constant text := user_id;
    size integer;
BEGIN
    PERFORM tallyhook.check_name('team_id', team), tallyhook.check_name('user_id', member);
    PERFORM tallyhook.lock_user(least(team, member), 'team'), tallyhook.lock_user(greatest(team, member), 'team');
    size := (SELECT coalesce(max(place), 0) FROM tallyhook.team_members m WHERE m.team_id = team);
    IF EXISTS (SELECT FROM tallyhook.team_members m WHERE (m.user_id, m.team_id) = (member, team)) THEN
        RETURN;
    ELSIF team = member THEN
        PERFORM tallyhook.refuse(format('the team %s cannot be its own member', team), 'A team''s own id has its plans already.');
    ELSIF EXISTS (SELECT FROM tallyhook.team_members m WHERE m.team_id = member) THEN
        PERFORM tallyhook.refuse(format('user_id %s is a team, and teams do not nest', member));
    ELSIF EXISTS (SELECT FROM tallyhook.team_members m WHERE m.user_id = team) THEN
        PERFORM tallyhook.refuse(format('team_id %s is a member of a team, and teams do not nest', team));
    ELSIF size >= 100000 THEN
        RAISE EXCEPTION 'the team % already has 100000 members', team USING ERRCODE = 'program_limit_exceeded';
    ELSIF (SELECT count(*) FROM tallyhook.team_members m WHERE m.user_id = member) >= 1000 THEN
        RAISE EXCEPTION 'the user % is already in 1000 teams', member USING ERRCODE = 'program_limit_exceeded';
    END IF;
    INSERT INTO tallyhook.team_members VALUES (team, member, size + 1);
    PERFORM tallyhook.notice('', 'user', member);
END $$;

CREATE OR REPLACE FUNCTION tallyhook.remove_member(team_id text, user_id text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    team constant text := team_id;
    member constant text := user_id;
    vacated integer;
BEGIN
    PERFORM tallyhook.check_name('team_id', team), tallyhook.check_name('user_id', member), tallyhook.lock_user(team, 'team');
    DELETE FROM tallyhook.team_members m WHERE (m.user_id, m.team_id) = (member, team) RETURNING place INTO vacated;
    IF NOT FOUND THEN
        RAISE EXCEPTION 'the user % is not a member of the team %', member, team USING ERRCODE = 'no_data_found';
    END IF;
    UPDATE tallyhook.team_members m SET place = place - 1 WHERE m.team_id = team AND place > vacated;
    -- Their seat may have gone to somebody else.
    PERFORM tallyhook.notice('', 'user', team) WHERE FOUND AND EXISTS (SELECT FROM tallyhook.stored_plans WHERE per_seat);
    PERFORM tallyhook.notice('', 'user', member);
END $$;
