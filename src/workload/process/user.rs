//! Looks users and groups up as the host's name service does.

use std::ffi::{CStr, CString, c_char, c_int};
use std::mem::MaybeUninit;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::workload::{Error, Result};

const MAX_GROUPS: usize = 1024;
/// The buffer size for one entry. It is large because a group's entry lists all its members.
const ENTRY_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

impl User {
    /// Reads `user` or `user:group`. A number needs no account; without one, its group has the same number.
    pub fn resolve(text: &str) -> Result<Self> {
        let missing = |what, name: &str| Error::Failed(format!("{what} {name:?} does not exist on this node"));
        // The kernel reads the largest id as "leave it as it is".
        let number = |text: &str| text.parse().ok().filter(|id| *id != u32::MAX);
        let (user, group) = text.split_once(':').map_or((text, None), |(user, group)| (user, Some(group)));
        let account = number(user).map_or_else(|| Account::named(user), Account::numbered);
        let uid = number(user).or(account.as_ref().map(|account| account.uid)).ok_or_else(|| missing("user", user))?;
        let (gid, groups) = match (group, account) {
            (Some(name), _) => (number(name).or_else(|| group_id(name)).ok_or_else(|| missing("group", name))?, vec![]),
            (None, Some(account)) => (account.gid, account.groups()),
            (None, None) => (uid, vec![]),
        };
        Ok(Self { uid, gid, groups })
    }

    /// The highest folder above `path` that this user may not pass through.
    pub fn blocked_at<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        let blocks = |folder: &&Path| {
            folder.metadata().is_ok_and(|folder| {
                let is_member = folder.gid() == self.gid || self.groups.contains(&folder.gid());
                let search = [(folder.uid() == self.uid, 0o100), (is_member, 0o010), (true, 0o001)];
                search.iter().find(|(applies, _)| *applies).is_some_and(|(_, bit)| folder.mode() & bit == 0)
            })
        };
        path.ancestors().skip(1).filter(blocks).last().filter(|_| self.uid != 0)
    }
}

struct Account {
    name: CString,
    uid: u32,
    gid: u32,
}

impl Account {
    fn named(name: &str) -> Option<Self> {
        let name = CString::new(name).ok()?;
        // SAFETY: `name` is a C string that outlives the call.
        unsafe { look_up(libc::getpwnam_r, name.as_ptr(), Self::copy) }
    }

    fn numbered(uid: u32) -> Option<Self> {
        // SAFETY: any number is a valid key.
        unsafe { look_up(libc::getpwuid_r, uid, Self::copy) }
    }

    fn copy(entry: &libc::passwd) -> Self {
        // SAFETY: `look_up` passes an entry that libc filled in, while the buffer with its strings is alive.
        Self { name: unsafe { CStr::from_ptr(entry.pw_name) }.into(), uid: entry.pw_uid, gid: entry.pw_gid }
    }

    fn groups(&self) -> Vec<u32> {
        let mut groups = vec![self.gid; MAX_GROUPS];
        let mut count = MAX_GROUPS as c_int;
        // SAFETY: `groups` has room for `count` ids, and no more are written.
        unsafe { libc::getgrouplist(self.name.as_ptr(), self.gid, groups.as_mut_ptr(), &mut count) };
        groups.truncate(count.try_into().unwrap_or(0));
        groups
    }
}

fn group_id(name: &str) -> Option<u32> {
    let name = CString::new(name).ok()?;
    // SAFETY: `name` is a C string that outlives the call.
    unsafe { look_up(libc::getgrnam_r, name.as_ptr(), |group| group.gr_gid) }
}

/// # Safety
/// `function` is one of libc's `get*_r` look-ups, and `key` is valid for it.
unsafe fn look_up<Key, Entry, Kept>(
    function: unsafe extern "C" fn(Key, *mut Entry, *mut c_char, usize, *mut *mut Entry) -> c_int,
    key: Key,
    keep: impl FnOnce(&Entry) -> Kept,
) -> Option<Kept> {
    let mut entry = MaybeUninit::uninit();
    let mut buffer = Vec::<c_char>::with_capacity(ENTRY_BYTES);
    let mut found = std::ptr::null_mut();
    // SAFETY: the buffer is as long as stated, and `found` ends up null or pointing at `entry`, filled in.
    unsafe {
        function(key, entry.as_mut_ptr(), buffer.as_mut_ptr(), ENTRY_BYTES, &mut found);
        found.as_ref().map(keep)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn users_are_found_by_name_or_number() {
        let ids = |text| User::resolve(text).map(|user| (user.uid, user.gid)).map_err(|error| error.to_string());
        assert_eq!(ids("root"), Ok((0, 0)));
        assert_eq!(ids("54321"), Ok((54321, 54321)));
        assert_eq!(ids("54321:root"), Ok((54321, 0)));
        assert_eq!(ids("no-such-user"), Err("user \"no-such-user\" does not exist on this node".into()));
        assert_eq!(ids("0:no-such-group"), Err("group \"no-such-group\" does not exist on this node".into()));
        assert!(ids("4294967295").is_err());
    }
}
