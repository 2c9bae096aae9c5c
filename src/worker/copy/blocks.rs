//! One round of copying a Block volume: the chunks whose digests differ are sent, written, and read back.
//!
//! rsync would search the whole device for each moved block, and would write the zeros of a thin disk.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use ring::digest::{Context, SHA256, digest};

use super::{Ask, Round, Sender, ask};
use crate::api::{Reason, Size};
use crate::worker::Volume;
use crate::worker::failure::{Doing, Failure, Result};
use crate::worker::office::Office;

const CHUNK: u64 = 1 << 20;

struct Device {
    file: File,
    /// How much of it is copied.
    length: u64,
    buffer: Vec<u8>,
}

impl Device {
    fn open(path: &Path, is_written: bool) -> Result<Self> {
        let mut file = File::options().read(true).write(is_written).open(path).doing("open the volume")?;
        let length = file.seek(SeekFrom::End(0)).doing("measure the volume")?;
        let device = Self { file, length, buffer: vec![0; CHUNK as usize] };
        device.forget_cache()?;
        Ok(device)
    }

    /// What is cached may be older than the disk, if a task writes past the cache, or newer, if it is yet to be written.
    fn forget_cache(&self) -> Result<()> {
        self.file.sync_all().doing("sync the volume")?;
        rustix::fs::fadvise(&self.file, 0, None, rustix::fs::Advice::DontNeed).doing("drop the volume's cache")
    }

    fn chunks(&self) -> u64 {
        self.length.div_ceil(CHUNK)
    }

    fn room_for(&mut self, chunk: u64) -> &mut [u8] {
        &mut self.buffer[..CHUNK.min(self.length - chunk * CHUNK) as usize]
    }

    fn read(&mut self, chunk: u64) -> Result<&[u8]> {
        let length = self.room_for(chunk).len();
        self.file.read_exact_at(&mut self.buffer[..length], chunk * CHUNK).doing("read the volume")?;
        Ok(&self.buffer[..length])
    }
}

/// One bit for each chunk.
struct Marks(Vec<u8>);

impl Marks {
    fn none_of(device: &Device) -> Self {
        Self(vec![0; device.chunks().div_ceil(8) as usize])
    }

    fn set(&mut self, chunk: u64) {
        self.0[(chunk / 8) as usize] |= 1 << (chunk % 8);
    }

    fn among(&self, chunks: u64) -> impl Iterator<Item = u64> {
        (0..chunks).filter(|chunk| self.0[(chunk / 8) as usize] & 1 << (chunk % 8) != 0)
    }
}

pub fn send_digests(path: &Path, mut line: &UnixStream) -> Round<()> {
    let mut device = Device::open(path, false)?;
    line.write_all(&device.length.to_le_bytes())?;
    for chunk in 0..device.chunks() {
        line.write_all(digest(&SHA256, device.read(chunk)?).as_ref())?;
    }
    Ok(())
}

pub fn send_chunks(path: &Path, mut line: &UnixStream) -> Round<()> {
    let mut device = Device::open(path, false)?;
    // The volume may have grown since its digests were sent.
    device.length = device.length.min(read_length(&mut line)?);
    let mut wanted = Marks::none_of(&device);
    line.read_exact(&mut wanted.0)?;
    for chunk in wanted.among(device.chunks()) {
        line.write_all(device.read(chunk)?)?;
    }
    Ok(())
}

fn read_length(line: &mut impl Read) -> io::Result<u64> {
    let mut length = [0; 8];
    line.read_exact(&mut length).map(|()| u64::from_le_bytes(length))
}

pub fn round(office: &Office, volume: Volume) -> Round<Sender> {
    let (line, is_live) = ask(office, &Ask::Digests, None)?;
    let mut line = BufReader::new(line);
    let mut device = Device::open(volume.path, true)?;
    let length = read_length(&mut line)?;
    if length > device.length {
        let [old, new] = [length, device.length].map(Size::from_bytes);
        return Err(
            Failure::because(Reason::NoSpace, format!("the volume has {old}, and the new disk only {new}")).into()
        );
    }
    device.length = length;
    let show = |doing: &str, chunk: u64| {
        let [done, all] = [chunk * CHUNK, length].map(|bytes| Size::from_bytes(bytes).rounded());
        office.progress(format!("{doing}, at {done} of {all}"));
    };

    let mut differing = Marks::none_of(&device);
    let mut expected = Context::new(&SHA256);
    for chunk in 0..device.chunks() {
        show("comparing", chunk);
        let ours = digest(&SHA256, device.read(chunk)?);
        let mut theirs = [0; 32];
        line.read_exact(&mut theirs)?;
        if theirs != ours.as_ref() {
            differing.set(chunk);
            expected.update(&theirs);
        }
    }
    drop(line);

    let (mut line, _) = ask(office, &Ask::Chunks, Some(is_live))?;
    line.write_all(&[&length.to_le_bytes(), differing.0.as_slice()].concat())?;
    for chunk in differing.among(device.chunks()) {
        show("copying", chunk);
        let received = device.room_for(chunk);
        line.read_exact(received)?;
        let length = received.len();
        device.file.write_all_at(&device.buffer[..length], chunk * CHUNK).doing("write to the new disk")?;
    }
    device.forget_cache()?;
    if is_live {
        return Ok(Sender::Live);
    }

    office.begin("verifying");
    let mut found = Context::new(&SHA256);
    for chunk in differing.among(device.chunks()) {
        found.update(digest(&SHA256, device.read(chunk)?).as_ref());
    }
    if found.finish().as_ref() != expected.finish().as_ref() {
        return Err(Failure::new("the new disk does not hold what was written to it").into());
    }
    Ok(Sender::Still)
}
