PRAGMA application_id = 1699113324;
PRAGMA user_version = 1;
PRAGMA journal_mode = wal;
BEGIN TRANSACTION;
CREATE TABLE conversations (
    id TEXT PRIMARY KEY, owner TEXT NOT NULL, revision INTEGER NOT NULL, saved REAL NOT NULL
);
INSERT INTO "conversations" VALUES('96be91005e4e6941eacb1a9d1ca07612','["shop", "ann"]',2,1.79827830019921278952e+09);
CREATE TABLE turns (
    conversation TEXT NOT NULL REFERENCES conversations ON DELETE CASCADE,
    position INTEGER NOT NULL,
    turn TEXT NOT NULL,
    PRIMARY KEY (conversation, position)
);
INSERT INTO "turns" VALUES('96be91005e4e6941eacb1a9d1ca07612',0,'{"id":"first","text":"When do you open? 🙂","reply":"Paris  is numb","reason":"length","stats":{"prompt_tokens":45,"reused_tokens":0,"drafted_tokens":0,"adoption":"none","output_tokens":14,"speculative_tokens":0,"wasted_tokens":0,"queue_ms":0.17,"prefill_ms":null,"first_token_ms":14.38,"dropped_turns":0},"context":"We open at seven.","reasoning":"Let me think"}');
INSERT INTO "turns" VALUES('96be91005e4e6941eacb1a9d1ca07612',1,'{"id":"second","text":"And on Sundays?","reply":"Paris  is numb","reason":"length","stats":{"prompt_tokens":101,"reused_tokens":59,"drafted_tokens":0,"adoption":"none","output_tokens":14,"speculative_tokens":0,"wasted_tokens":0,"queue_ms":0.09,"prefill_ms":null,"first_token_ms":11.59,"dropped_turns":0},"context":"We open at seven.","reasoning":""}');
CREATE INDEX conversations_by_age ON conversations (saved);
COMMIT;
