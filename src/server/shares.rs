//! Divides something scarce among tokens, so that none can take all of it, and readers always leave some for admins.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::authorise::Caller;
use super::error::{ApiError, Result};
use crate::api::{Name, Role};

pub struct Pool {
    /// What is counted. It follows the number in a refusal, as in "512 open watches".
    unit: &'static str,
    total: usize,
    /// Each scope has the whole `total` to itself. One that has nothing taken has no entry.
    scopes: Mutex<HashMap<Name, Taken>>,
}

#[derive(Default)]
struct Taken {
    by_all: usize,
    by_readers: usize,
    by_token: HashMap<Name, usize>,
}

/// What a caller has taken. Dropping it gives that back.
pub struct Share {
    pool: Arc<Pool>,
    scope: Name,
    caller: Caller,
    amount: usize,
}

impl Pool {
    pub fn new(total: usize, unit: &'static str) -> Arc<Self> {
        Arc::new(Self { unit, total, scopes: Mutex::default() })
    }

    /// Takes one unit for the caller, or refuses if a limit is reached.
    pub fn take(self: &Arc<Self>, caller: &Caller) -> Result<Share> {
        self.take_in(&Name::default(), caller)
    }

    /// Takes one unit from the total of `scope`, such as one of a node's streams.
    pub fn take_in(self: &Arc<Self>, scope: &Name, caller: &Caller) -> Result<Share> {
        let mut share = Share { scope: scope.clone(), pool: self.clone(), caller: caller.clone(), amount: 0 };
        share.grow(1)?;
        Ok(share)
    }

    /// A share with nothing in it yet.
    pub fn empty_share(self: &Arc<Self>, caller: &Caller) -> Share {
        Share { scope: Name::default(), pool: self.clone(), caller: caller.clone(), amount: 0 }
    }

    fn admit(&self, taken: &Taken, caller: &Caller, amount: usize) -> Result<()> {
        let total = self.total;
        let unit = self.unit;
        let three_quarters = total - total / 4;
        let own_limit = if caller.role == Role::Admin { three_quarters } else { total / 2 };
        let own = taken.by_token.get(&caller.token).copied().unwrap_or(0);
        let refusal = if own + amount > own_limit {
            format!("token/{} has reached its limit of {own_limit} {unit}", caller.token)
        } else if caller.role != Role::Admin && taken.by_readers + amount > three_quarters {
            format!("editor and read-only tokens have reached their limit of {three_quarters} {unit}")
        } else if taken.by_all + amount > total {
            format!("this controller has reached its limit of {total} {unit}")
        } else {
            return Ok(());
        };
        Err(ApiError::too_many(format_args!("{refusal}; try again once some have ended")))
    }
}

impl Share {
    pub fn grow(&mut self, amount: usize) -> Result<()> {
        let mut scopes = self.pool.scopes.lock();
        let taken = scopes.entry(self.scope.clone()).or_default();
        self.pool.admit(taken, &self.caller, amount)?;
        taken.by_all += amount;
        if self.caller.role != Role::Admin {
            taken.by_readers += amount;
        }
        *taken.by_token.entry(self.caller.token.clone()).or_default() += amount;
        self.amount += amount;
        Ok(())
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let mut scopes = self.pool.scopes.lock();
        let Some(taken) = scopes.get_mut(&self.scope) else { return };
        taken.by_all -= self.amount;
        if self.caller.role != Role::Admin {
            taken.by_readers -= self.amount;
        }
        if let Some(own) = taken.by_token.get_mut(&self.caller.token) {
            *own -= self.amount;
            if *own == 0 {
                taken.by_token.remove(&self.caller.token);
            }
        }
        if taken.by_all == 0 {
            scopes.remove(&self.scope);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn take_all(pool: &Arc<Pool>, scope: &str, token: &str, role: Role) -> Vec<Share> {
        let caller = Caller::new(token, role);
        std::iter::from_fn(|| pool.take_in(&scope.into(), &caller).ok()).collect()
    }

    #[test]
    fn no_token_takes_all_and_readers_leave_a_quarter_for_admins() {
        let pool = Pool::new(100, "things");
        let callers = [("a", Role::ReadOnly), ("b", Role::ReadOnly), ("c", Role::ReadOnly), ("admin", Role::Admin)];
        let held = callers.map(|(token, role)| take_all(&pool, "node", token, role));
        assert_eq!(held.each_ref().map(Vec::len), [50, 25, 0, 25]);
        assert_eq!(take_all(&pool, "other-node", "a", Role::ReadOnly).len(), 50);
        drop(held);
        assert!(pool.scopes.lock().is_empty());
        assert_eq!(take_all(&pool, "node", "admin", Role::Admin).len(), 75);
    }
}
