//! What must be the same in every worker's PostgreSQL, or equal values could hash, sort or print differently.

use std::collections::HashMap;
use tokio_postgres::Client;

pub const MAJOR_VERSION: &str = "major version";

/// Nobody can change `template0`. The column with the provider's locale has had two names.
const QUERY: &str = "
    SELECT name, value FROM pg_database d, LATERAL (VALUES
        ('major version', (current_setting('server_version_num')::int / 10000)::text),
        ('encoding', pg_encoding_to_char(d.encoding)::text),
        ('LC_COLLATE', d.datcollate),
        ('LC_CTYPE', d.datctype),
        ('locale provider', CASE d.datlocprovider WHEN 'c' THEN 'libc' WHEN 'i' THEN 'icu' ELSE 'builtin' END),
        ('provider''s locale', coalesce(to_jsonb(d) ->> 'datlocale', to_jsonb(d) ->> 'daticulocale', ''))
    ) platform (name, value)
    WHERE d.datname = 'template0'";

pub async fn read(client: &Client) -> Result<HashMap<String, String>, tokio_postgres::Error> {
    client.query(QUERY, &[]).await?.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?))).collect()
}
