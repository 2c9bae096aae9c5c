use super::{Fixture, PLUGIN, attached, attachment_id, consumer, job, plugin, stopped, task, uid};
use crate::api::{AllocationPhase, Key, Orders, PluginSpec, Reason, Term, UnreadableOrder};

fn unreadable<Id>(uid: Id) -> Vec<UnreadableOrder<Id>> {
    vec![UnreadableOrder { uid, key: Key::new("default", "any") }]
}

fn volume_reason(fixture: &Fixture, number: u128) -> Option<Reason> {
    fixture.volume_reports[&number].waiting.as_ref().map(|wait| wait.reason)
}

/// A new link, on which only the plugin's order can be read.
fn relink(fixture: &mut Fixture) {
    assert!(fixture.node.welcome(Term::default()));
    fixture.obey(Orders {
        complete: true,
        allocations: vec![(uid(PLUGIN), Some(plugin("csi", PluginSpec::default())))],
        unreadable_allocations: unreadable(uid(1)),
        unreadable_volumes: unreadable(attachment_id(11)),
        ..Orders::default()
    });
}

#[test]
fn an_unreadable_order_is_not_a_withdrawn_one() {
    let mut fixture = Fixture::mounted(PluginSpec::default());
    for _ in 0..2 {
        relink(&mut fixture);
        fixture.pass(600);
        fixture.did(&[]);
        assert_eq!(fixture.status(1), (AllocationPhase::Running, Some(Reason::OrderUnreadable)));
        assert_eq!(volume_reason(&fixture, 11), Some(Reason::OrderUnreadable));
        fixture.restart();
    }
}

#[test]
fn nothing_starts_on_the_order_before_an_unreadable_one() {
    let mut fixture = Fixture::new();
    fixture.order(1, job("web", vec![task("web")]));
    fixture.did(&["start web"]);
    fixture.obey(Orders { unreadable_allocations: unreadable(uid(1)), ..Orders::default() });
    fixture.exit("web", 1);
    fixture.pass(600);
    fixture.did(&[]);
    fixture.order(1, job("web", vec![task("web")]));
    fixture.did(&["start web"]);
}

#[test]
fn an_unreadable_order_fails_alone() {
    let mut fixture = Fixture::new();
    fixture.obey(Orders {
        allocations: vec![(uid(2), Some(job("web", vec![task("web")])))],
        unreadable_allocations: unreadable(uid(1)),
        ..Orders::default()
    });
    fixture.did(&["start web"]);
    assert_eq!(fixture.status(1), (AllocationPhase::Pending, Some(Reason::OrderUnreadable)));
    assert!(fixture.node.knows_of(uid(1)));
    fixture.complete(&[], &[]);
    assert!(!fixture.node.knows_of(uid(1)));
}

#[test]
fn a_readable_order_ends_the_wait() {
    let mut fixture = Fixture::mounted(PluginSpec::default());
    relink(&mut fixture);
    fixture.volume(11, attached("data", &[1]));
    fixture.order(1, consumer("db", "data"));
    assert_eq!(fixture.status(1), (AllocationPhase::Running, None));
    assert_eq!(volume_reason(&fixture, 11), None);
    fixture.order(1, stopped(consumer("db", "data")));
    fixture.did(&["stop db", "unpublish 11 for 1", "unstage 11"]);
}
