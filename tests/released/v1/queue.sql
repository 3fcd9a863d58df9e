BEGIN TRANSACTION;
CREATE TABLE event (
	id INTEGER NOT NULL, 
	job_id INTEGER NOT NULL, 
	at FLOAT NOT NULL, 
	text TEXT, 
	PRIMARY KEY (id), 
	FOREIGN KEY(job_id) REFERENCES job (id)
);
INSERT INTO "event" VALUES(1,1,1.79819469260204529764e+09,'"Submitted."');
INSERT INTO "event" VALUES(2,1,1.79819469276167964938e+09,'"Pilot started."');
INSERT INTO "event" VALUES(3,1,1.7981946954248287678e+09,'"Pilot finished."');
INSERT INTO "event" VALUES(4,1,1.79819469544970774645e+09,'"Planned. You asked for no delay."');
INSERT INTO "event" VALUES(5,1,1.79819469547319316865e+09,'"Started."');
INSERT INTO "event" VALUES(6,1,1.79819469813966679571e+09,'"Finished."');
INSERT INTO "event" VALUES(7,2,1.79819469940976595879e+09,'"Submitted."');
INSERT INTO "event" VALUES(8,2,1.798194699469555378e+09,'"Started."');
INSERT INTO "event" VALUES(9,2,1.79819469972547221186e+09,'"The job exited with status 3."');
INSERT INTO "event" VALUES(10,3,1.79819470065203213687e+09,'"Submitted."');
INSERT INTO "event" VALUES(11,3,1.79819470069347310068e+09,'"Planned. It starts as early as --not-before allows. The intensity is flat until the deadline, so waiting gains nothing."');
INSERT INTO "event" VALUES(12,4,1.7981947018606507778e+09,'"Submitted."');
INSERT INTO "event" VALUES(13,4,1.79819470191484713549e+09,'"Planned. The intensity is flat until the deadline, so waiting gains nothing."');
INSERT INTO "event" VALUES(14,5,1.79819470294636869428e+09,'"Submitted."');
CREATE TABLE job (
	id INTEGER NOT NULL, 
	"key" VARCHAR NOT NULL, 
	revision INTEGER NOT NULL, 
	kind VARCHAR(10) NOT NULL, 
	name TEXT, 
	request TEXT, 
	source TEXT, 
	fingerprint VARCHAR, 
	state VARCHAR(8) NOT NULL, 
	outcome VARCHAR(11), 
	exit_code INTEGER, 
	cancel_requested BOOLEAN NOT NULL, 
	held BOOLEAN NOT NULL, 
	forced BOOLEAN NOT NULL, 
	checkpointing BOOLEAN NOT NULL, 
	reason TEXT, 
	warnings TEXT, 
	submitted_at FLOAT NOT NULL, 
	queued_at FLOAT NOT NULL, 
	deadline FLOAT, 
	planned_start FLOAT, 
	"plan" TEXT, 
	next_tick FLOAT, 
	schedule_id INTEGER, 
	started_at FLOAT, 
	finished_at FLOAT, 
	site VARCHAR NOT NULL, 
	siting TEXT, 
	cpus INTEGER NOT NULL, 
	gpus INTEGER NOT NULL, 
	memory_gb FLOAT NOT NULL, 
	attempt INTEGER NOT NULL, 
	run_name VARCHAR, 
	slot TEXT, 
	estimate TEXT, 
	prediction TEXT, 
	pilot TEXT, 
	actual TEXT, 
	earlier_runs TEXT, 
	PRIMARY KEY (id), 
	UNIQUE ("key")
);
INSERT INTO "job" VALUES(1,'9f50b43b51d3',5,'QUEUED','"piloted"','{"command": ["sh", "-c", "for e in 1 2 3 4 5 6; do sleep 0.4; echo Epoch $e/6 loss 0.5; done"], "directory": "@ROOT@/project", "pue": 1.2, "min_saving_pct": 2.0, "deadline": null, "not_before": null, "now": true, "duration_s": null, "power_w": null, "cpus": null, "gpus": null, "visible_gpus": [], "w_per_gpu": 250.0, "pilot": {"isolation": "overlay", "scratch": "@ROOT@/state/jobs/9f50b43b51d3/ecosched-pilot-9f50b43b51d3", "state_folder": "@ROOT@/state", "copy_limit_bytes": 1000000000.0, "limit_s": null}, "progress": {"epochs": null, "steps": null, "pattern": null, "hook": true}, "max_co2_g": 1000.0, "max_energy_kwh": null, "snapshot": false, "digests": {}, "snapshot_folder": null, "memory_gb": null, "after": [], "pausable": false, "checkpoint": null, "recurrence": null, "time_zone": "UTC", "project": null, "offline": true}','{"kind": "typical", "description": "bundled time-of-day averages of 2021-2024 (Electricity Maps)", "basis": "lifecycle", "region": "DE", "region_name": "Germany", "flat_g_per_kwh": null, "notes": [], "pue": null, "service": null, "area": null, "service_url": null, "offline": false, "issued_at": null, "fallback": null, "settlement": null}','442374dde392faafd590d186','DONE','SUCCEEDED',0,0,0,0,0,'"Finished."','[]',1.79819469260204529764e+09,1.79819469260204529764e+09,1.79828109858523797984e+09,1.79819469544156885143e+09,'{"segments": [[1798194695.4415689, 1798194697.8597758]], "reserved": [[1798194695.4415689, 1798194699.585238]], "late": false, "crowded": false, "warning": null, "prediction": {"co2_g": 8.0137808e-06, "co2_range_g": [6.164446769230768e-06, 1.041791504e-05], "run_now_co2_g": 8.0137808e-06}}',NULL,NULL,1.79819469566614198677e+09,1.79819469807919216151e+09,'local',NULL,1,0,0.002,1,'run-1',NULL,'{"duration_s": 2.418207, "duration_range_s": [1.860159230769231, 3.1436691000000003], "energy_kwh": 1.9792e-08, "energy_range_kwh": [1.5224615384615382e-08, 2.5729599999999998e-08], "basis": "The job ran to its end within the pilot. Energy: CPU modelled, RAM modelled."}','{"co2_g": 8.0137808e-06, "co2_range_g": [6.164446769230768e-06, 1.041791504e-05], "run_now_co2_g": 8.0137808e-06}','{"started_at": 1798194692.92947, "duration_s": 2.418207, "cpu_s": 0.013662, "energy_kwh": 1.9791999999999996e-08, "components": {"cpu": {"energy_kwh": 1.9215999999999998e-08, "method": "modelled", "detail": "load model, assuming 3.5 W a thread"}, "ram": {"energy_kwh": 5.759999999999999e-10, "method": "modelled", "detail": "0.3725 W per GB resident"}}, "co2_g": 8.013780799999998e-06, "run_now_co2_g": 8.013780799999998e-06, "notes": [], "paused_s": 0.0, "paused_energy_kwh": 0.0, "gpus_used": 0, "peak_memory_bytes": 2000000, "peak_gpu_memory_bytes": null, "work": {"epochs": 6.0, "steps": null, "total_epochs": 6.0, "total_steps": null}}','{"started_at": 1798194695.666142, "duration_s": 2.411771, "cpu_s": 0.017052, "energy_kwh": 2.4680999999999998e-08, "components": {"cpu": {"energy_kwh": 2.4099999999999997e-08, "method": "modelled", "detail": "load model, assuming 3.5 W a thread"}, "ram": {"energy_kwh": 5.81e-10, "method": "modelled", "detail": "0.3725 W per GB resident"}}, "co2_g": 9.9933369e-06, "run_now_co2_g": 9.9933369e-06, "notes": [], "paused_s": 0.0, "paused_energy_kwh": 0.0, "gpus_used": 0, "peak_memory_bytes": 2000000, "peak_gpu_memory_bytes": null, "work": {"epochs": 6.0, "steps": null, "total_epochs": 6.0, "total_steps": null}}','[]');
INSERT INTO "job" VALUES(2,'af2a7a2db446',2,'FOREGROUND','"sh"','{"command": ["sh", "-c", "echo out; echo err >&2; exit 3"], "directory": "@ROOT@/project", "pue": 1.2, "min_saving_pct": 2.0, "deadline": null, "not_before": null, "now": false, "duration_s": null, "power_w": null, "cpus": null, "gpus": null, "visible_gpus": [], "w_per_gpu": 250.0, "pilot": null, "progress": {"epochs": null, "steps": null, "pattern": null, "hook": true}, "max_co2_g": null, "max_energy_kwh": null, "snapshot": false, "digests": {}, "snapshot_folder": null, "memory_gb": null, "after": [], "pausable": false, "checkpoint": null, "recurrence": null, "time_zone": "UTC", "project": "thesis", "offline": true}','{"kind": "typical", "description": "bundled time-of-day averages of 2021-2024 (Electricity Maps)", "basis": "lifecycle", "region": "DE", "region_name": "Germany", "flat_g_per_kwh": null, "notes": [], "pue": null, "service": null, "area": null, "service_url": null, "offline": false, "issued_at": null, "fallback": null, "settlement": null}','5658c8fec1bdd03c9d912360','DONE','FAILED',3,0,0,0,0,'"The job exited with status 3."','[]',1.79819469940976595879e+09,1.79819469940976595879e+09,NULL,1.79819469944988822932e+09,NULL,NULL,NULL,1.79819469965626597407e+09,1.79819469965867877007e+09,'local',NULL,1,0,0.0,1,'run-1',NULL,NULL,NULL,NULL,'{"started_at": 1798194699.656266, "duration_s": 0.001254, "cpu_s": 0.005736, "energy_kwh": 6.692333333333333e-09, "components": {"cpu": {"energy_kwh": 6.692e-09, "method": "modelled", "detail": "load model, assuming 3.5 W a thread"}, "ram": {"energy_kwh": 3.333333333333333e-13, "method": "modelled", "detail": "0.3725 W per GB resident"}}, "co2_g": 2.7097257666666668e-06, "run_now_co2_g": 2.7097257666666668e-06, "notes": [], "paused_s": 0.0, "paused_energy_kwh": 0.0, "gpus_used": 0, "peak_memory_bytes": 1700000, "peak_gpu_memory_bytes": null, "work": null}','[]');
INSERT INTO "job" VALUES(3,'5804b3f50069',1,'QUEUED','"sh"','{"command": ["sh", "-c", "echo resumed"], "directory": "@ROOT@/project", "pue": 1.2, "min_saving_pct": 2.0, "deadline": null, "not_before": 2100594700.6520321, "now": false, "duration_s": 3600.0, "power_w": null, "cpus": null, "gpus": null, "visible_gpus": [], "w_per_gpu": 250.0, "pilot": null, "progress": {"epochs": null, "steps": null, "pattern": null, "hook": true}, "max_co2_g": null, "max_energy_kwh": null, "snapshot": false, "digests": {}, "snapshot_folder": null, "memory_gb": 0.001, "after": [], "pausable": true, "checkpoint": null, "recurrence": null, "time_zone": "UTC", "project": null, "offline": true}','{"kind": "constant", "description": "your constant 100 g/kWh", "basis": null, "region": "DE", "region_name": "Germany", "flat_g_per_kwh": 100.0, "notes": [], "pue": null, "service": null, "area": null, "service_url": null, "offline": false, "issued_at": null, "fallback": null, "settlement": null}','1a222ab5337d7b81a0418be9','WAITING',NULL,NULL,0,0,0,0,'"It starts as early as --not-before allows. The intensity is flat until the deadline, so waiting gains nothing."','[]',1.79819470065203213687e+09,1.79819470065203213687e+09,2.10068470065203213685e+09,2.10059470065203213683e+09,'{"segments": [[2100594700.6520321, 2100598300.6520321]], "reserved": [[2100594700.6520321, 2100598301.6520321]], "late": false, "crowded": false, "warning": null, "prediction": {"co2_g": 0.5535, "co2_range_g": [0.16605, 0.7195499999999999], "run_now_co2_g": 0.5535}}',NULL,NULL,NULL,NULL,'local',NULL,1,0,0.001,1,NULL,NULL,'{"duration_s": 3600.0, "duration_range_s": [3600.0, 3600.0], "energy_kwh": 0.005535, "energy_range_kwh": [0.0016605, 0.0071955], "basis": "Duration is as you gave it. Power is modelled: 4.61 W for 1 CPU and 0 GPU at full load."}','{"co2_g": 0.5535, "co2_range_g": [0.16605, 0.7195499999999999], "run_now_co2_g": 0.5535}',NULL,NULL,'[]');
INSERT INTO "job" VALUES(4,'3750cde92045',1,'QUEUED','"true"','{"command": ["true"], "directory": "@ROOT@/project", "pue": 1.2, "min_saving_pct": 2.0, "deadline": null, "not_before": 2100594701.8606508, "now": false, "duration_s": 3600.0, "power_w": null, "cpus": null, "gpus": null, "visible_gpus": [], "w_per_gpu": 250.0, "pilot": null, "progress": {"epochs": null, "steps": null, "pattern": null, "hook": true}, "max_co2_g": null, "max_energy_kwh": null, "snapshot": false, "digests": {}, "snapshot_folder": null, "memory_gb": null, "after": [3], "pausable": false, "checkpoint": null, "recurrence": null, "time_zone": "UTC", "project": null, "offline": true}','{"kind": "constant", "description": "your constant 100 g/kWh", "basis": null, "region": "DE", "region_name": "Germany", "flat_g_per_kwh": 100.0, "notes": [], "pue": null, "service": null, "area": null, "service_url": null, "offline": false, "issued_at": null, "fallback": null, "settlement": null}','c0ab77568b3fa31fefd33178','WAITING',NULL,NULL,0,0,0,0,'"The intensity is flat until the deadline, so waiting gains nothing."','[]',1.7981947018606507778e+09,1.7981947018606507778e+09,2.10068830265203213697e+09,2.10059830165203213683e+09,'{"segments": [[2100598301.6520321, 2100601901.6520321]], "reserved": [[2100598301.6520321, 2100601902.6520321]], "late": false, "crowded": false, "warning": null, "prediction": {"co2_g": 0.5535, "co2_range_g": [0.16605, 0.7195499999999999], "run_now_co2_g": 0.5535}}',NULL,NULL,NULL,NULL,'local',NULL,1,0,0.0,1,NULL,NULL,'{"duration_s": 3600.0, "duration_range_s": [3600.0, 3600.0], "energy_kwh": 0.005535, "energy_range_kwh": [0.0016605, 0.0071955], "basis": "Duration is as you gave it. Power is modelled: 4.61 W for 1 CPU and 0 GPU at full load."}','{"co2_g": 0.5535, "co2_range_g": [0.16605, 0.7195499999999999], "run_now_co2_g": 0.5535}',NULL,NULL,'[]');
INSERT INTO "job" VALUES(5,'188e7069e243',0,'SCHEDULE','"true"','{"command": ["true"], "directory": "@ROOT@/project", "pue": 1.2, "min_saving_pct": 2.0, "deadline": null, "not_before": 2100594702.9463687, "now": false, "duration_s": 3600.0, "power_w": null, "cpus": null, "gpus": null, "visible_gpus": [], "w_per_gpu": 250.0, "pilot": null, "progress": {"epochs": null, "steps": null, "pattern": null, "hook": true}, "max_co2_g": null, "max_energy_kwh": null, "snapshot": false, "digests": {}, "snapshot_folder": null, "memory_gb": null, "after": [], "pausable": false, "checkpoint": null, "recurrence": {"expression": "0 1 * * *", "deadline": "8h"}, "time_zone": "UTC", "project": null, "offline": true}','{"kind": "constant", "description": "your constant 100 g/kWh", "basis": null, "region": "DE", "region_name": "Germany", "flat_g_per_kwh": 100.0, "notes": [], "pue": null, "service": null, "area": null, "service_url": null, "offline": false, "issued_at": null, "fallback": null, "settlement": null}','c0ab77568b3fa31fefd33178','WAITING',NULL,NULL,0,0,0,0,'"The intensity is flat until the deadline, so waiting gains nothing."','[]',1.79819470294636869428e+09,1.79819470294636869428e+09,2100675600.0,2100646800.0,'{"segments": [[2100646800.0, 2100650400.0]], "reserved": [[2100646800.0, 2100650401.0]], "late": false, "crowded": false, "warning": null, "prediction": {"co2_g": 0.5535, "co2_range_g": [0.16605, 0.7195499999999999], "run_now_co2_g": 0.5535}}',2100646800.0,NULL,NULL,NULL,'local',NULL,1,0,0.0,1,NULL,NULL,'{"duration_s": 3600.0, "duration_range_s": [3600.0, 3600.0], "energy_kwh": 0.005535, "energy_range_kwh": [0.0016605, 0.0071955], "basis": "Duration is as you gave it. Power is modelled: 4.61 W for 1 CPU and 0 GPU at full load."}','{"co2_g": 0.5535, "co2_range_g": [0.16605, 0.7195499999999999], "run_now_co2_g": 0.5535}',NULL,NULL,'[]');
CREATE TABLE setting (
	name VARCHAR NOT NULL, 
	value VARCHAR NOT NULL, 
	PRIMARY KEY (name)
);
INSERT INTO "setting" VALUES('planned_for','{"at": 1798194701.9061885, "machine": "58f0a57127d4", "sites": [], "forecasts": {"constant DE None 100.0 None": "c6359bcfadc9"}, "jobs": {"3": [1, false, false, null], "4": [1, false, false, null]}}');
CREATE INDEX ix_job_state ON job (state);
CREATE INDEX ix_job_kind ON job (kind);
CREATE INDEX ix_job_schedule_id ON job (schedule_id);
CREATE INDEX ix_job_fingerprint ON job (fingerprint);
CREATE INDEX ix_event_job_id ON event (job_id);
COMMIT;
PRAGMA user_version = 1;
