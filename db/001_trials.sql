-- Facts only: nothing in a database is code. docs/database.md describes the columns.

CREATE TABLE devices (
    id INTEGER PRIMARY KEY,
    target TEXT NOT NULL,
    name TEXT NOT NULL,
    arch TEXT NOT NULL,
    units INTEGER NOT NULL,
    lanes INTEGER NOT NULL,
    shared_bytes INTEGER NOT NULL,
    launch_us REAL NOT NULL,
    bytes_per_us REAL NOT NULL,
    half_operations_per_us REAL NOT NULL,
    float32_operations_per_us REAL NOT NULL,
    UNIQUE (target, name, arch, units, lanes, shared_bytes)
);

CREATE TABLE specs (
    id INTEGER PRIMARY KEY,
    definition TEXT NOT NULL UNIQUE,
    q_heads INTEGER NOT NULL,
    kv_heads INTEGER NOT NULL,
    head_dim INTEGER NOT NULL,
    dtype TEXT NOT NULL,
    layout TEXT NOT NULL
);

CREATE TABLE workloads (
    id INTEGER PRIMARY KEY,
    spec_id INTEGER NOT NULL REFERENCES specs (id),
    definition TEXT NOT NULL UNIQUE,
    name TEXT NOT NULL,
    batch INTEGER NOT NULL,
    queries INTEGER NOT NULL,
    kv_capacity INTEGER NOT NULL
);

CREATE TABLE trials (
    id INTEGER PRIMARY KEY,
    device_id INTEGER NOT NULL REFERENCES devices (id),
    workload_id INTEGER NOT NULL REFERENCES workloads (id),
    fingerprint TEXT NOT NULL,
    family TEXT NOT NULL,
    knobs TEXT NOT NULL,
    stage TEXT NOT NULL CHECK (stage IN ('search', 'final')),
    status TEXT NOT NULL,
    time_us REAL,
    noise_us REAL,
    error TEXT,
    is_default INTEGER NOT NULL DEFAULT 0,
    chosen INTEGER NOT NULL DEFAULT 0,
    created_at TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%SZ'))
);

CREATE INDEX workloads_of_spec ON workloads (spec_id);
CREATE INDEX trials_of_workload ON trials (device_id, workload_id, fingerprint);
CREATE INDEX chosen_trials ON trials (device_id, workload_id, id) WHERE chosen;
CREATE INDEX default_finals ON trials (device_id, workload_id, id) WHERE is_default;

-- The choice of the latest final of each workload on each device. A final stores the default first, chosen or not.
CREATE VIEW winners AS
SELECT
    trials.id AS trial_id,
    devices.id AS device_id,
    devices.name AS device,
    workloads.id AS workload_id,
    workloads.name AS workload,
    trials.family,
    trials.knobs,
    trials.time_us,
    trials.noise_us,
    (
        SELECT rival.time_us FROM trials AS rival
        WHERE rival.is_default AND rival.device_id = trials.device_id AND rival.workload_id = trials.workload_id
        ORDER BY rival.created_at DESC, rival.id DESC LIMIT 1
    ) AS default_us,
    trials.fingerprint
FROM devices CROSS JOIN workloads CROSS JOIN trials ON trials.id = (
    SELECT id FROM trials WHERE chosen AND device_id = devices.id AND workload_id = workloads.id
    ORDER BY created_at DESC, id DESC LIMIT 1
);
