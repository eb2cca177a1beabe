-- A database of format 1. Never edit it: every later version must still open it whole.
PRAGMA application_id = 1635021934;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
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
INSERT INTO "devices" VALUES(1,'cuda','Made-up GPU','sm_80',108,32,166912,1.0,1000000.0,100000000.0,10000000.0);
CREATE TABLE specs (
    id INTEGER PRIMARY KEY,
    definition TEXT NOT NULL UNIQUE,
    q_heads INTEGER NOT NULL,
    kv_heads INTEGER NOT NULL,
    head_dim INTEGER NOT NULL,
    dtype TEXT NOT NULL,
    layout TEXT NOT NULL
);
INSERT INTO "specs" VALUES(1,'{"causal": true, "decode": true, "dtype": "float16", "head_dim": 64, "kv_dtype": "float16", "kv_heads": 2, "layout": "paged", "page_size": 16, "q_heads": 4, "v_dim": 64}',4,2,64,'float16','paged');
INSERT INTO "specs" VALUES(2,'{"causal": true, "dtype": "float16", "head_dim": 64, "kv_dtype": "float16", "kv_heads": 2, "layout": "ragged", "q_heads": 4, "softcap": true, "v_dim": 64, "window": true}',4,2,64,'float16','ragged');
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
INSERT INTO "trials" VALUES(1,1,1,'0123456789abcdef','mma','{"blocks": 1, "dim_warps": 1, "key_warps": 4, "keys": 16, "partition_keys": 64, "partitions": 3, "row_warps": 1, "stages": 3, "warp_rows": 16}','search','ok',12.5,0.1,NULL,0,0,'2027-01-01T00:00:00Z');
INSERT INTO "trials" VALUES(2,1,1,'0123456789abcdef','mma','{"blocks": 1, "dim_warps": 1, "key_warps": 4, "keys": 16, "partition_keys": 64, "partitions": 3, "row_warps": 1, "stages": 2, "warp_rows": 16}','search','ok',10.25,0.1,NULL,0,0,'2027-01-01T00:00:00Z');
INSERT INTO "trials" VALUES(3,1,1,'0123456789abcdef','mma','{"blocks": 1, "dim_warps": 1, "key_warps": 4, "keys": 16, "partition_keys": 64, "partitions": 3, "row_warps": 1, "stages": 4, "warp_rows": 16}','search','wrong',NULL,NULL,'out[0, 1, 2] is nan',0,0,'2027-01-01T00:00:00Z');
INSERT INTO "trials" VALUES(4,1,1,'0123456789abcdef','mma','{"blocks": 1, "dim_warps": 1, "key_warps": 4, "keys": 16, "partition_keys": 64, "partitions": 3, "row_warps": 1, "stages": 3, "warp_rows": 16}','final','ok',12.0,0.1,NULL,1,0,'2027-01-01T00:00:00Z');
INSERT INTO "trials" VALUES(5,1,1,'0123456789abcdef','mma','{"blocks": 1, "dim_warps": 1, "key_warps": 4, "keys": 16, "partition_keys": 64, "partitions": 3, "row_warps": 1, "stages": 2, "warp_rows": 16}','final','ok',10.0,0.1,NULL,0,1,'2027-01-01T00:00:00Z');
INSERT INTO "trials" VALUES(6,1,2,'0123456789abcdef','mma','{"blocks": 1, "dim_warps": 1, "key_warps": 4, "keys": 16, "partition_keys": 64, "partitions": 3, "row_warps": 1, "stages": 3, "warp_rows": 16}','search','ok',31.0,0.5,NULL,0,0,'2027-01-01T00:00:00Z');
INSERT INTO "trials" VALUES(7,1,2,'0123456789abcdef','mma','{"blocks": 1, "dim_warps": 1, "key_warps": 4, "keys": 16, "partition_keys": 64, "partitions": 3, "row_warps": 1, "stages": 3, "warp_rows": 16}','final','ok',30.0,0.5,NULL,1,1,'2027-01-01T00:00:00Z');
CREATE TABLE workloads (
    id INTEGER PRIMARY KEY,
    spec_id INTEGER NOT NULL REFERENCES specs (id),
    definition TEXT NOT NULL UNIQUE,
    name TEXT NOT NULL,
    batch INTEGER NOT NULL,
    queries INTEGER NOT NULL,
    kv_capacity INTEGER NOT NULL
);
INSERT INTO "workloads" VALUES(1,1,'{"batch": [{"count": 1, "kv_len": 300, "q_len": 1}, {"count": 1, "kv_len": 41, "q_len": 1}], "causal": true, "dtype": "float16", "head_dim": 64, "kv_heads": 2, "layout": "paged", "page_size": 16, "q_heads": 4}','decode',2,2,304);
INSERT INTO "workloads" VALUES(2,2,'{"batch": [{"count": 1, "kv_len": 64, "q_len": 64}], "causal": true, "dtype": "float16", "head_dim": 64, "kv_heads": 2, "layout": "ragged", "q_heads": 4, "softcap": 30.0, "window": 32}','prefill',1,64,32);
CREATE INDEX trials_of_workload ON trials (device_id, workload_id, fingerprint);
CREATE INDEX chosen_trials ON trials (device_id, workload_id, id) WHERE chosen;
CREATE INDEX default_finals ON trials (device_id, workload_id, id) WHERE is_default;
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
COMMIT;
