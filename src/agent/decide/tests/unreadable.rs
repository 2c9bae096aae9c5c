use super::{Bench, PLUGIN, attached, consumer, job, plugin, stopped, task, uid};
use crate::api::{AllocationPhase, Key, Orders, PluginSpec, Reason, Term, UnreadableOrder};

fn unreadable(number: u128) -> Vec<UnreadableOrder> {
    vec![UnreadableOrder { uid: uid(number), key: Key::new("default", "any") }]
}

fn volume_reason(bench: &Bench, number: u128) -> Option<Reason> {
    bench.volume_reports[&number].waiting.as_ref().map(|wait| wait.reason)
}

/// A new link, on which only the plugin's order can be read.
fn relink(bench: &mut Bench) {
    assert!(bench.node.welcome(Term::default()));
    bench.obey(Orders {
        complete: true,
        allocations: vec![(uid(PLUGIN), Some(plugin("csi", PluginSpec::default())))],
        unreadable_allocations: unreadable(1),
        unreadable_volumes: unreadable(11),
        ..Orders::default()
    });
}

#[test]
fn an_unreadable_order_is_not_a_withdrawn_one() {
    let mut bench = Bench::mounted(PluginSpec::default());
    for _ in 0..2 {
        relink(&mut bench);
        bench.pass(600);
        bench.did(&[]);
        assert_eq!(bench.status(1), (AllocationPhase::Running, Some(Reason::OrderUnreadable)));
        assert_eq!(volume_reason(&bench, 11), Some(Reason::OrderUnreadable));
        bench.restart();
    }
}

#[test]
fn nothing_starts_on_the_order_before_an_unreadable_one() {
    let mut bench = Bench::new();
    bench.order(1, job("web", vec![task("web")]));
    bench.did(&["start web"]);
    bench.obey(Orders { unreadable_allocations: unreadable(1), ..Orders::default() });
    bench.exit("web", 1);
    bench.pass(600);
    bench.did(&[]);
    bench.order(1, job("web", vec![task("web")]));
    bench.did(&["start web"]);
}

#[test]
fn an_unreadable_order_fails_alone() {
    let mut bench = Bench::new();
    bench.obey(Orders {
        allocations: vec![(uid(2), Some(job("web", vec![task("web")])))],
        unreadable_allocations: unreadable(1),
        ..Orders::default()
    });
    bench.did(&["start web"]);
    assert_eq!(bench.status(1), (AllocationPhase::Pending, Some(Reason::OrderUnreadable)));
    assert!(bench.node.knows_of(uid(1)));
    bench.complete(&[], &[]);
    assert!(!bench.node.knows_of(uid(1)));
}

#[test]
fn a_readable_order_ends_the_wait() {
    let mut bench = Bench::mounted(PluginSpec::default());
    relink(&mut bench);
    bench.volume(11, attached("data", &[1]));
    bench.order(1, consumer("db", "data"));
    assert_eq!(bench.status(1), (AllocationPhase::Running, None));
    assert_eq!(volume_reason(&bench, 11), None);
    bench.order(1, stopped(consumer("db", "data")));
    bench.did(&["stop db", "unpublish 11 for 1"]);
}
