/*
 * Preloaded into a server, this moves its clock by the seconds that the link $PG_CDC_CLOCK points to.
 * libfaketime will not do: it leaves the true time to workers that PostgreSQL 15 forks in a signal handler.
 */
#include <errno.h>
#include <stdlib.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

int
gettimeofday(struct timeval *result, void *zone)
{
	const char *link = getenv("PG_CDC_CLOCK");
	char		seconds[32] = {0};
	struct timespec now;
	int			saved_errno = errno;

	clock_gettime(CLOCK_REALTIME, &now);
	if (link != NULL && readlink(link, seconds, sizeof(seconds) - 1) > 0)
		now.tv_sec += atol(seconds);
	result->tv_sec = now.tv_sec;
	result->tv_usec = now.tv_nsec / 1000;
	errno = saved_errno;
	return 0;
}
