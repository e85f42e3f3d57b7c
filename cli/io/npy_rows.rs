//! Writes a NumPy matrix whose number of rows is not known until the end.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use crate::failure::{Failure, Result};

const MAGIC: &[u8] = b"\x93NUMPY\x01\x00";
/// With the magic and its own length the header takes 128 bytes, which any shape fits.
const HEADER_LEN: u16 = 118;

/// A .npy file that grows a row at a time. It is valid after every row, however the run ends.
pub struct RowWriter {
    path: PathBuf,
    file: File,
    shape: [usize; 2],
}

impl RowWriter {
    pub fn create(path: &Path) -> Result<Self> {
        let create = || {
            let mut writer = Self { path: path.into(), file: File::create(path)?, shape: [0, 0] };
            writer.write_header().map(|()| writer)
        };
        create().map_err(|error| Failure::input(format!("{}: {error}", path.display())))
    }

    pub fn push(&mut self, row: &[f32]) -> Result {
        let bytes: Vec<_> = row.iter().flat_map(|value| value.to_le_bytes()).collect();
        self.shape = [self.shape[0] + 1, row.len()];
        let written = self.file.write_all(&bytes).and_then(|()| self.write_header());
        written.map_err(Failure::writing(self.path.display()))
    }

    fn write_header(&mut self) -> io::Result<()> {
        let [rows, len] = self.shape;
        let fields =
            format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({rows}, {len})}}");
        let padded = format!("{fields:width$}\n", width = usize::from(HEADER_LEN) - 1);
        self.file.rewind()?;
        self.file.write_all(&[MAGIC, &HEADER_LEN.to_le_bytes(), padded.as_bytes()].concat())?;
        self.file.seek(SeekFrom::End(0)).map(drop)
    }
}
