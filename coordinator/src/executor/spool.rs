//! Rows that a statement reads again. All but the newest go to a nameless temporary file.

use bytes::{BufMut, Bytes, BytesMut};
use howdah_common::error::{SqlError, SqlResult, SqlState};
use std::io::SeekFrom;
use tokio::fs::File;
use tokio::io::{AsyncReadExt, AsyncSeekExt, AsyncWriteExt};

const CHUNK_BYTES: usize = 4 << 20;

/// What is pushed together comes back in one chunk. It is filled first, and only then read.
#[derive(Default)]
pub struct Spool {
    file: Option<File>,
    /// Where each chunk in the file ends.
    ends: Vec<usize>,
    newest: BytesMut,
}

impl Spool {
    pub async fn push(&mut self, rows: &[u8]) -> SqlResult<()> {
        self.newest.put_slice(rows);
        if self.newest.len() >= CHUNK_BYTES {
            let file = match &mut self.file {
                Some(file) => file,
                none => none.insert(File::from_std(tempfile::tempfile().map_err(failure)?)),
            };
            file.write_all(&self.newest).await.map_err(failure)?;
            file.flush().await.map_err(failure)?;
            self.ends.push(self.ends.last().unwrap_or(&0) + self.newest.len());
            self.newest.clear();
        }
        Ok(())
    }

    /// `None` after the last one.
    pub async fn chunk(&mut self, index: usize) -> SqlResult<Option<Bytes>> {
        let (Some(file), Some(&end)) = (&mut self.file, self.ends.get(index)) else {
            return Ok((index == self.ends.len()).then(|| Bytes::copy_from_slice(&self.newest)));
        };
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before]);
        let mut chunk = vec![0; end - start];
        file.seek(SeekFrom::Start(start as u64)).await.map_err(failure)?;
        file.read_exact(&mut chunk).await.map_err(failure)?;
        Ok(Some(chunk.into()))
    }
}

fn failure(error: std::io::Error) -> SqlError {
    SqlError::raised(SqlState::SYSTEM_ERROR, format!("the coordinator could not use a temporary file: {error}"))
}
