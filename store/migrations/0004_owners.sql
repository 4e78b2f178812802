-- Parts facts, which are shared, from judgements, which have an owner. The tables that users query
-- become views with the same columns. No table has an index, which every commit would rewrite.

-- One row for each pass (embeddings, tensors, probe) over some content.
CREATE TABLE stages (
    id             BIGINT NOT NULL,
    fingerprint    VARCHAR NOT NULL,
    recipe         VARCHAR NOT NULL,  -- what the pass was asked; empty if it predates stages
    borrowed       VARCHAR,           -- the fingerprint of a base that it read from
    reusable       BOOLEAN NOT NULL,  -- false if another try might do better
    depth          VARCHAR NOT NULL,
    step           BIGINT,
    saved_at       TIMESTAMP,
    place          VARCHAR NOT NULL,
    bytes_read     BIGINT NOT NULL,
    files_digest   VARCHAR,
    tensors_digest VARCHAR,
    description    JSON NOT NULL,
    unchecked      JSON NOT NULL
);

-- Two values are comparable only if their last four columns are equal.
CREATE TABLE stage_readings (
    stage_id  BIGINT NOT NULL,
    ordinal   INTEGER NOT NULL,
    metric    VARCHAR NOT NULL,
    value     DOUBLE NOT NULL CHECK (isfinite(value)),
    stderr    DOUBLE,
    evidence  VARCHAR NOT NULL,
    version   INTEGER NOT NULL,
    reference VARCHAR NOT NULL,
    tokenizer VARCHAR NOT NULL,
    sampled   BOOLEAN NOT NULL
);

-- A row for each value, since DuckDB reads lists 2,048 at a time however long they are.
CREATE TABLE stage_vectors (
    stage_id BIGINT NOT NULL,
    name     VARCHAR NOT NULL,
    label    VARCHAR NOT NULL,
    value    DOUBLE NOT NULL
);

-- The vectors by tensor. They are long, and are read only for a checkpoint's neighbours.
CREATE TABLE stage_tensor_vectors AS FROM stage_vectors;

-- One row for each owner and each save that it has seen.
CREATE TABLE judgements (
    id               BIGINT NOT NULL,
    checkpoint       VARCHAR NOT NULL,
    place            VARCHAR NOT NULL,  -- the checkpoint, whatever the working directory
    fingerprint      VARCHAR NOT NULL,  -- changes when its files do
    recipe           VARCHAR NOT NULL,  -- digest of the depth, domains and reference text
    revision         VARCHAR,
    run              VARCHAR NOT NULL,
    run_key          VARCHAR NOT NULL,
    stage            INTEGER NOT NULL,  -- of training
    step             BIGINT,
    position         VARCHAR NOT NULL,  -- sorts a run
    superseded       BOOLEAN NOT NULL DEFAULT false,  -- this step was saved again in its place
    abandoned_at     TIMESTAMP,         -- when training, rolled back, saved a lower step instead
    pruned           BOOLEAN NOT NULL,  -- its verdict is final, and its readings may be gone
    depth            VARCHAR NOT NULL,
    verdict          VARCHAR,           -- none until it is first judged
    base             VARCHAR,
    base_id          BIGINT,
    no_base          VARCHAR NOT NULL,  -- why there is none
    domain           VARCHAR,
    finished         BOOLEAN,           -- it was judged as the last of a run that had ended
    last_good        VARCHAR,
    unreadable       VARCHAR,
    parameters       BIGINT,
    bytes_read       BIGINT NOT NULL,
    saved_at         TIMESTAMP,
    screened_at      TIMESTAMP NOT NULL,
    files_digest     VARCHAR,
    tensors_digest   VARCHAR,
    location         JSON NOT NULL,
    description      JSON NOT NULL,
    unchecked        JSON NOT NULL,               -- metric: why it has no value
    undecided        JSON NOT NULL DEFAULT '{}',  -- rule: why it could say neither yes nor no
    streaks          JSON NOT NULL DEFAULT '{}',  -- rule: checkpoints in a row for which it held
    owner            VARCHAR NOT NULL,  -- 'watch ' and its source, 'base ...', or a command's options
    context          BOOLEAN NOT NULL,  -- judged only as the history of one that was asked about
    first_seen_at    TIMESTAMP NOT NULL,
    overwritten      BOOLEAN NOT NULL DEFAULT false,  -- anything was saved in its place since
    stage_ids        BIGINT[] NOT NULL,               -- the shallowest first
    marks            UBIGINT[] NOT NULL,              -- by which copies are found
    borrowed         VARCHAR,
    base_target      VARCHAR,
    base_fingerprint VARCHAR,
    distrusted       JSON NOT NULL DEFAULT '[]',  -- metrics that are unfit to be baselines
    memory           JSON,                        -- the fold's state after it
    accepted         BOOLEAN NOT NULL DEFAULT false,  -- a person said that the change here is meant
    stale_since      TIMESTAMP                    -- set while it waits to be judged, or judged again
);

-- Values that an owner works out from a run's history, such as how far the weights moved.
CREATE TABLE derived_readings (
    result_id BIGINT NOT NULL,
    ordinal   INTEGER NOT NULL,
    metric    VARCHAR NOT NULL,
    value     DOUBLE NOT NULL CHECK (isfinite(value)),
    evidence  VARCHAR NOT NULL
);

-- One row for each owner and each run that it has judged.
CREATE TABLE run_states (
    owner     VARCHAR NOT NULL,
    run_key   VARCHAR NOT NULL,
    criteria  VARCHAR NOT NULL,  -- digest of the policy and domain that it was judged under
    ended     BOOLEAN NOT NULL,
    steady    BOOLEAN NOT NULL,  -- nothing earlier bears on a next checkpoint that is ok
    latest_id BIGINT,
    verdict   VARCHAR,
    first_bad VARCHAR,
    last_good VARCHAR
);

-- Where the latest daemon serves its page, for links. At most one row.
CREATE TABLE page (url VARCHAR);

-- The daemon's reference text, by the labels of its vectors, to show the passages that got worse.
CREATE TABLE passages (
    label VARCHAR NOT NULL,
    text  VARCHAR NOT NULL
);

-- One row for each result that has been queued for a tracker.
CREATE TABLE tracked (
    tracker   VARCHAR NOT NULL,
    place     VARCHAR NOT NULL,  -- its folder, experiment or project
    result_id BIGINT NOT NULL,
    state     VARCHAR NOT NULL,  -- a digest of what it was told
    event_id  VARCHAR NOT NULL
);

-- A watched run goes to its watch entry, which keeps one result for each save: its own if there is
-- one. Incidents know a save by its first result's id, so that result gives up its id.
CREATE TEMP TABLE watchers AS
SELECT run_key, source, 'watch ' || source AS owner, settings::JSON->>0 AS recipe
FROM (
    SELECT source, run_key FROM run_progress UNION SELECT source, run_key FROM queue
    UNION SELECT sources.source, key FROM incidents JOIN sources ON name = incidents.source
          WHERE kind = 'run'
) JOIN sources USING (source)
QUALIFY row_number() OVER (PARTITION BY run_key ORDER BY active DESC, source) = 1;

CREATE TEMP TABLE moves AS
SELECT id AS result_id,
       CASE WHEN id = kept THEN oldest WHEN id = oldest AND kept IS NOT NULL THEN kept ELSE id END
           AS new_id,
       CASE WHEN id = kept THEN owner ELSE 'an earlier release, recipe ' || recipe END AS owner
FROM (
    SELECT id, results.recipe, owner, min(id) OVER saves AS oldest,
           arg_max(id, (unreadable IS NULL, results.recipe = watchers.recipe,
                        list_position(['sample', 'embeddings', 'weights', 'probe'], depth), id))
               FILTER (owner IS NOT NULL) OVER saves AS kept
    FROM results LEFT JOIN watchers USING (run_key)
    WINDOW saves AS (PARTITION BY place, fingerprint)
);

INSERT INTO stages BY NAME
SELECT id, fingerprint, '' AS recipe, true AS reusable, depth, step, saved_at, place, bytes_read,
       files_digest, tensors_digest, description, unchecked
FROM results WHERE id IN (SELECT result_id FROM readings) ORDER BY id;

INSERT INTO stage_readings BY NAME
SELECT result_id AS stage_id, * EXCLUDE (result_id, derived, trusted, precision)
FROM readings WHERE NOT derived ORDER BY result_id, ordinal;

INSERT INTO derived_readings
SELECT new_id, ordinal, metric, value, evidence FROM readings JOIN moves USING (result_id)
WHERE derived ORDER BY ALL;

INSERT INTO judgements BY NAME
SELECT results.* REPLACE (own.new_id AS id, bases.new_id AS base_id), own.owner, false AS context,
       min(screened_at) OVER (PARTITION BY place, fingerprint) AS first_seen_at,
       revision IS NULL AND (superseded OR position < max(position) OVER (PARTITION BY place))
           AS overwritten,
       if(id IN (SELECT id FROM stages), [id], []) AS stage_ids,
       coalesce(marks, []) AS marks, coalesce(distrusted, '[]') AS distrusted
FROM results JOIN moves AS own ON own.result_id = id
LEFT JOIN moves AS bases ON bases.result_id = base_id
LEFT JOIN (
    SELECT result_id AS id,
           list(list_bit_xor(digests)) || list_sort(flatten(list(digests)))[:64] AS marks
    FROM tensor_digests GROUP BY result_id
) USING (id)
LEFT JOIN (
    SELECT result_id AS id, to_json(list(metric)) AS distrusted
    FROM readings WHERE NOT trusted GROUP BY result_id
) USING (id)
ORDER BY own.new_id;

CREATE TABLE judgement_findings AS
SELECT findings.* REPLACE (new_id AS result_id) FROM findings JOIN moves USING (result_id)
ORDER BY new_id, ordinal;

CREATE TABLE stage_digests AS SELECT * RENAME (result_id AS stage_id) FROM tensor_digests;
CREATE TABLE stage_sketches AS SELECT * RENAME (result_id AS stage_id) FROM sketches;

-- Until its owner next judges it, a run stands as its open incident says or, with none, as its
-- checkpoints since the last that was ok do.
INSERT INTO run_states
SELECT owner, run_key, '', coalesce(ended, false), false, latest_id,
       coalesce(severity, verdict, 'ok'), coalesce(report->>'first_bad', first_bad),
       CASE WHEN report IS NOT NULL THEN report->>'last_good' ELSE last_good END
FROM (
    SELECT owner, run_key, arg_max(id, (position, id)) AS latest_id,
           arg_max(verdict, list_position(['warning', 'unreadable', 'critical'], verdict))
               FILTER (position > good) AS verdict,
           arg_min(checkpoint, position) FILTER (position > good) AS first_bad,
           arg_max(checkpoint, position) FILTER (verdict = 'ok') AS last_good
    FROM (
        SELECT *, coalesce(max(position) FILTER (verdict = 'ok') OVER (PARTITION BY owner, run_key), '')
            AS good
        FROM judgements WHERE NOT superseded AND abandoned_at IS NULL
    ) GROUP BY owner, run_key
)
LEFT JOIN (
    SELECT owner, run_key, ended, severity, report
    FROM watchers LEFT JOIN run_progress USING (source, run_key)
    LEFT JOIN incidents ON kind = 'run' AND key = run_key AND resolved_at IS NULL
    QUALIFY row_number() OVER (PARTITION BY run_key ORDER BY id DESC) = 1
) USING (owner, run_key);

CREATE OR REPLACE TABLE incidents AS
SELECT incidents.*, owner FROM incidents LEFT JOIN watchers ON kind = 'run' AND key = run_key
ORDER BY id;

ALTER TABLE run_progress DROP COLUMN stale;
ALTER TABLE run_progress DROP COLUMN ended;
ALTER TABLE listings ADD COLUMN refused JSON DEFAULT '{}';  -- run: why its layout is not read

DROP TABLE temp.moves;
DROP TABLE temp.watchers;
DROP VIEW runs;
DROP VIEW checkpoint_findings;
DROP VIEW checkpoint_metrics;
DROP VIEW checkpoints;
DROP TABLE results;
DROP TABLE readings;
DROP TABLE findings;
DROP TABLE tensor_digests;
DROP TABLE sketches;

-- `effort` is what went into a verdict: each depth that was reached, a base, and any other option.
CREATE VIEW given_judgements AS
SELECT *, split_part(fingerprint, '.', 1) AS save, starts_with(owner, 'watch ') AS watched,
       list_position(['ok', 'warning', 'unreadable', 'critical'], verdict) AS gravity,
       ['sample', 'embeddings', 'weights', 'probe'][:list_position(
           ['sample', 'embeddings', 'weights', 'probe'], if(unreadable IS NULL, depth, 'sample'))]
       || if(base_id IS NULL, [], ['base'])
       || regexp_extract_all(owner, ' --(?:policy|params|domain|reference-text|domain-tokens) ')
           AS effort
FROM judgements WHERE verdict IS NOT NULL AND NOT context;

-- Where owners differ, a watch entry's verdict is shown, or else the gravest that still stands.
-- A command's stands until a later command has looked at the same save with no less effort.
CREATE VIEW ranked_judgements AS
WITH asked AS (
    SELECT id, place, save, screened_at, effort FROM given_judgements
    WHERE NOT (watched OR starts_with(owner, 'base '))
), outdone AS (
    SELECT earlier.id FROM asked AS earlier JOIN asked AS later USING (place, save)
    WHERE (later.screened_at, later.id) > (earlier.screened_at, earlier.id)
        AND list_has_all(later.effort, earlier.effort)
)
SELECT *,
       row(watched, NOT starts_with(owner, 'base '), stands, gravity, len(effort), screened_at, id)
           AS authority
FROM (SELECT *, id NOT IN (FROM outdone) AS stands FROM given_judgements);

CREATE VIEW results AS
SELECT * EXCLUDE (context, first_seen_at, overwritten, stage_ids, marks, borrowed, base_target,
                  base_fingerprint, distrusted, memory, accepted, stale_since)
FROM judgements WHERE verdict IS NOT NULL AND NOT context;

CREATE VIEW result_stages AS
SELECT id AS result_id, unnest(stage_ids) AS stage_id, generate_subscripts(stage_ids, 1) AS turn
FROM given_judgements;

CREATE VIEW readings AS
SELECT result_id, ordinal::INTEGER AS ordinal, metric, value, stderr, evidence, derived,
       NOT contains(distrusted, '"' || metric || '"') AS trusted,
       version, 'float32' AS precision, reference, tokenizer, sampled
FROM (
    (SELECT * EXCLUDE (stage_id, turn) REPLACE (1000 * (turn - 1) + ordinal AS ordinal),
            false AS derived
     FROM result_stages JOIN stage_readings USING (stage_id)
     QUALIFY turn = max(turn) OVER (PARTITION BY result_id, metric))
    UNION ALL BY NAME
    SELECT * REPLACE (9000 + ordinal AS ordinal), true AS derived,
           1 AS version, '' AS reference, '' AS tokenizer, false AS sampled
    FROM derived_readings
    UNION ALL BY NAME  -- What the trainer logged belongs to the save, and not to its content.
    SELECT result_id, 8000 + turn AS ordinal, entry.key AS metric, entry.value.value AS value,
           entry.value.evidence AS evidence, false AS derived, 1 AS version,
           entry.value.objective AS reference, '' AS tokenizer, false AS sampled
    FROM (
        SELECT id AS result_id, unnest(logged) AS entry, generate_subscripts(logged, 1) AS turn
        FROM (SELECT id, map_entries((description->'logged')::MAP(VARCHAR,
                  STRUCT(value DOUBLE, evidence VARCHAR, objective VARCHAR))) AS logged
              FROM judgements)
    ) WHERE entry.value.value IS NOT NULL
) JOIN (SELECT id AS result_id, distrusted FROM given_judgements) USING (result_id);

CREATE VIEW findings AS FROM judgement_findings WHERE result_id IN (SELECT id FROM results);

CREATE VIEW tensor_digests AS
SELECT result_id, file, tensors, digests FROM result_stages JOIN stage_digests USING (stage_id)
QUALIFY turn = max(turn) OVER (PARTITION BY result_id);

CREATE VIEW sketches AS
SELECT result_id, part, sketch FROM result_stages JOIN stage_sketches USING (stage_id);

CREATE VIEW vectors AS
SELECT result_id, name, label, value
FROM result_stages JOIN (FROM stage_vectors UNION ALL FROM stage_tensor_vectors) USING (stage_id);

-- Each checkpoint once, as it was last seen.
CREATE VIEW checkpoints AS
SELECT id, run, checkpoint, stage, step, depth, verdict, base, domain, last_good, saved_at,
       screened_at, run_key, position, abandoned_at, owner
FROM (
    SELECT *, max(screened_at) OVER (PARTITION BY place, position, save) AS seen_at
    FROM ranked_judgements WHERE NOT superseded
)
QUALIFY row_number() OVER (PARTITION BY place, position ORDER BY seen_at DESC, authority DESC) = 1;

CREATE VIEW checkpoint_metrics AS
SELECT run, checkpoint, stage, step, verdict, metric, value, stderr, id AS result_id, position
FROM checkpoints JOIN readings ON result_id = id;

CREATE VIEW checkpoint_findings AS
SELECT run, checkpoint, stage, step, rule, severity, message, last_good, id AS result_id, position
FROM checkpoints JOIN judgement_findings ON result_id = id;

CREATE VIEW owned_runs AS
SELECT run, run_key, checkpoints, flagged, latest, step, verdict, last_good, screened_at, latest_id,
       first_bad, owner, watched, effort, position, reach, judged_at, left_behind
FROM (
    SELECT run_key, arg_max(run, screened_at) AS run, count(*) AS checkpoints,
           count(*) FILTER (verdict <> 'ok') AS flagged, max(screened_at) AS screened_at
    FROM checkpoints GROUP BY run_key
) JOIN run_states USING (run_key)
JOIN (
    SELECT owner, run_key, max(position) AS reach, max(screened_at) AS judged_at
    FROM given_judgements GROUP BY ALL
) USING (owner, run_key)
JOIN (
    SELECT id AS latest_id, checkpoint AS latest, step, position, watched, effort,
           bool_or(superseded OR abandoned_at IS NOT NULL) OVER (PARTITION BY place, save)
               AS left_behind
    FROM given_judgements
    WHERE place IN (SELECT place FROM judgements WHERE id IN (SELECT latest_id FROM run_states))
) USING (latest_id);

-- Each run as one owner sees it: the gravest view that still stands. A command's stands until a
-- watch entry has got as far, or a later command has with no less effort.
CREATE VIEW runs AS
WITH views AS MATERIALIZED (FROM owned_runs), outdone AS (
    SELECT this.latest_id FROM views AS this JOIN views AS other USING (run_key)
    WHERE NOT this.watched AND other.reach >= this.position AND (other.watched OR (
        other.judged_at > this.judged_at AND list_has_all(other.effort, this.effort)
        AND NOT starts_with(other.owner, 'base ')))
)
SELECT run, run_key, checkpoints, flagged, latest, step, verdict, last_good, screened_at, latest_id,
       first_bad, owner
FROM views
QUALIFY row_number() OVER (
    PARTITION BY run_key
    ORDER BY latest_id IN (FROM outdone) OR (left_behind AND NOT watched), starts_with(owner, 'base '),
             list_position(['critical', 'unreadable', 'warning', 'ok'], verdict),
             position DESC, judged_at DESC
) = 1;
