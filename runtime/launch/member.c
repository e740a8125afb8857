// The team over the links is a star: everything goes through rank 0.
#include "runtime/launch/member.h"

#include "runtime/launch/sockets.h"

#include <math.h>
#include <string.h>

// The watch sees the same end of a rank, and ends this process before the wait is over.
static void move(const Team *team, int link, bool is_send, void *data, size_t bytes) {
  const Links *links = team->context;
  int socket = links->to[link].sockets[CHANNEL_TEAM];
  if (is_send ? socket_send(socket, data, bytes) : socket_receive(socket, data, bytes, INFINITY))
    return;
  linger();
  Failure failure = {0};
  failure_set(&failure, "the connection to rank %d on %s broke", link,
              links->to[link].machine.text);
  watch_abandon(&failure);
}

static void gather(const Team *team, const void *mine, void *all, size_t bytes) {
  whereabouts_wait(team->whereabouts, WAIT_RESULTS);
  if (team->rank == 0)
    memcpy(all, mine, bytes);
  else
    move(team, 0, true, (void *)mine, bytes);
  for (int rank = 1; team->rank == 0 && rank < team->size; rank++)
    move(team, rank, false, (char *)all + rank * bytes, bytes);
  whereabouts_go_on(team->whereabouts);
}

static void broadcast(const Team *team, void *data, size_t bytes) {
  whereabouts_wait(team->whereabouts, WAIT_RESULTS);
  if (team->rank != 0)
    move(team, 0, false, data, bytes);
  for (int rank = 1; team->rank == 0 && rank < team->size; rank++)
    move(team, rank, true, data, bytes);
  whereabouts_go_on(team->whereabouts);
}

bool member_join(Member *member, const Job *job, const Launcher *launcher, Rendezvous *rendezvous,
                 Reporter reporter, Failure *failure) {
  *member = (Member){.launcher = *launcher,
                     .whereabouts = {.lock = PTHREAD_MUTEX_INITIALIZER, .host.wait = WAIT_NONE}};
  if (!rendezvous_meet(rendezvous, launcher, &member->links, failure))
    return false;
  if (launcher->local_rank < 0)
    member->launcher.local_rank = member->links.local_rank;
  if (launcher->local_size < 0)
    member->launcher.local_size = member->links.local_size;
  member->team = (Team){.rank = launcher->rank,
                        .size = launcher->size,
                        .local_rank = member->launcher.local_rank,
                        .local_size = member->launcher.local_size,
                        .has_launcher = launcher->name != NULL,
                        .gather = gather,
                        .broadcast = broadcast,
                        .context = &member->links,
                        .whereabouts = &member->whereabouts};
  return watch_begin(&(WatchSetup){job->program, &member->launcher, &member->links,
                                   &member->whereabouts, rendezvous->timeout, reporter},
                     failure);
}

// MPI then carries the results too, since its messages move on only inside its calls.
bool member_use_mpi(Member *member, const Job *job, Failure *failure) {
  TeamJoiner *join = NULL;
  if (member->launcher.why_no_mpi)
    failure_set(failure, "%s", member->launcher.why_no_mpi);
  else
    join = (TeamJoiner *)job_load_library(job, "mpi", "mlc_join_mpi", "Open MPI", failure);
  if (!ranks_agree(&member->team, failure) || !join)
    return false;
  Team linked = member->team;
  whereabouts_wait(&member->whereabouts, WAIT_CONNECTION);
  join(&member->team);
  whereabouts_go_on(&member->whereabouts);
  if (member->team.rank != linked.rank || member->team.size != linked.size)
    failure_set(failure,
                "%s started rank %d of %d, and MPI makes it rank %d of %d; use Open MPI's mpirun, "
                "or srun --mpi=pmix",
                member->launcher.name, linked.rank, linked.size, member->team.rank,
                member->team.size);
  return ranks_agree(&linked, failure);
}

void member_leave(Member *member) {
  whereabouts_enter(member->team.whereabouts, ACTIVITY_END, 0);
  if (member->team.leave) {
    team_barrier(&member->team); // shows the watch who is late, as MPI's end cannot
    member->team.leave(&member->team);
  }
  watch_end();
  links_close(&member->links);
}
