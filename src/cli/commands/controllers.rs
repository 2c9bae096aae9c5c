//! `berth get controllers` and `berth delete controller/NAME`. Controllers are not records, so they have routes of their
//! own.

use anyhow::ensure;

use crate::api::{Kind, check_name};
use crate::cli::select::Selection;
use crate::cli::terminal::exit::bad_input;
use crate::cli::terminal::out::{Table, note, say};
use crate::client::{Call, Client};
use crate::server::access::{CONTROLLERS_PATH, Listed, Listing, PeerStatus};

/// The names that the selection gives, if it is of controllers.
pub fn named_by(selection: &Selection) -> Option<Vec<&str>> {
    selection.names_after("controllers").or_else(|| selection.names_after("controller"))
}

/// Without names, all of them.
pub async fn list(client: &Client, names: &[&str]) -> anyhow::Result<Vec<Listed>> {
    let Listing { controllers, mut items } = client.json(Call::get(CONTROLLERS_PATH)).await?;
    ensure!(controllers.is_empty() || !items.is_empty(), "this controller is too old to list the others; upgrade it");
    for name in names {
        ensure!(items.iter().any(|it| it.peer.name == *name), "controller {name:?} not found");
    }
    items.retain(|it| names.is_empty() || names.contains(&it.peer.name.as_str()));
    Ok(items)
}

pub fn print_table(all: &[Listed], has_headings: bool, is_whole: bool) {
    let mut table = if has_headings { Table::new(["NAME", "STATUS", "ROLE", "ADDRESS"]) } else { Table::default() };
    for Listed { peer, status, leads, .. } in all {
        let role = if *leads { "leader" } else { "follower" };
        table.row([peer.name.clone(), format!("{status:?}"), role.into(), peer.address.clone()]);
    }
    table.print();
    let voters = all.iter().filter(|it| !it.peer.peer_url.is_empty() && it.status != PeerStatus::Joining).count();
    if is_whole && voters == 2 {
        note!("With two controllers, the loss of either stops both. Add a third.");
    }
}

pub async fn delete(client: &Client, names: &[&str], is_dry: bool, may_be_missing: bool) -> anyhow::Result<()> {
    if names.is_empty() {
        return Err(bad_input("name the controller to remove, as controller/NAME"));
    }
    for name in names {
        check_name(Kind::Node, name).map_err(|why| bad_input(format!("{why}; see `berth get controllers`")))?;
        match client.json::<Listed>(Call::delete(format!("{CONTROLLERS_PATH}/{name}")).dry_run(is_dry)).await {
            Err(error) if error.is_not_found() && may_be_missing => {}
            Err(error) => return Err(error.into()),
            Ok(_) => say!("controller/{name} deleted, with its etcd member{}", if is_dry { " (dry run)" } else { "" }),
        }
    }
    Ok(())
}
