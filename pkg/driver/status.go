package driver

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"path"
	"strings"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/metrics"
	"github.com/headroom-csi/headroom/pkg/volume"
)

var kindCodes = map[errs.Kind]codes.Code{
	errs.Invalid:      codes.InvalidArgument,
	errs.NoPool:       codes.InvalidArgument,
	errs.NotFound:     codes.NotFound,
	errs.Conflict:     codes.AlreadyExists,
	errs.OutOfRange:   codes.OutOfRange,
	errs.NoSpace:      codes.ResourceExhausted,
	errs.Busy:         codes.Aborted,
	errs.InUse:        codes.FailedPrecondition,
	errs.Precondition: codes.FailedPrecondition,
	errs.Damaged:      codes.FailedPrecondition,
	errs.Unavailable:  codes.Unavailable,
}

// codeOf is the one place that decides a failed call's code.
func codeOf(method string, err error) codes.Code {
	var kind errs.Kind
	if !errors.As(err, &kind) {
		if code := status.FromContextError(err).Code(); code != codes.Unknown {
			return code
		}
		return codes.Internal
	}
	code := kindCodes[kind]
	switch {
	// Only after this code does the resizer follow a request that is lowered again.
	case kind == errs.NoSpace && strings.HasSuffix(method, "ExpandVolume"):
		return codes.OutOfRange
	// The resizer would take this one as "wait until the pod is gone".
	case code == codes.FailedPrecondition && method == csi.Controller_ControllerExpandVolume_FullMethodName:
		return codes.Internal
	}
	return code
}

// Interceptor turns errors into statuses and logs each call. where, such as `node "a"`, is added to errors.
// The log takes chosen fields only, so secrets and mount options never reach it.
func Interceptor(where string) grpc.UnaryServerInterceptor {
	return func(ctx context.Context, request any, call *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
		start, method := time.Now(), path.Base(call.FullMethod)
		response, err := handle(ctx, request)

		fields, subject := []slog.Attr{slog.String("method", method)}, ""
		if named, ok := request.(interface{ GetVolumeId() string }); ok {
			subject = fmt.Sprintf("%.128s", named.GetVolumeId())
			fields = append(fields, slog.String("volume", subject))
		} else if named, ok := request.(interface{ GetSnapshotId() string }); ok {
			subject = fmt.Sprintf("%.128s", named.GetSnapshotId())
			fields = append(fields, slog.String("snapshot", subject))
		} else if named, ok := request.(interface{ GetName() string }); ok {
			subject = fmt.Sprintf("%.128s", named.GetName())
			fields = append(fields, slog.String("name", subject))
		}
		if sized, ok := request.(interface{ GetCapacityRange() *csi.CapacityRange }); ok {
			fields = append(fields, slog.Int64("required", sized.GetCapacityRange().GetRequiredBytes()))
		}
		fields = append(fields, slog.Duration("duration", time.Since(start)))
		observe := func(code codes.Code) {
			metrics.Calls.WithLabelValues(method, code.String()).Observe(time.Since(start).Seconds())
		}
		if err == nil {
			observe(codes.OK)
			slog.LogAttrs(ctx, levelOf(method), "call", fields...)
			return response, nil
		}
		failure, isStatus := status.FromError(err)
		if !isStatus {
			if subject != "" {
				err = fmt.Errorf("%s %q on %s: %w", volume.ID{Snapshot: strings.Contains(method, "Snapshot")}.Kind(), subject, where, err)
			}
			failure = status.New(codeOf(call.FullMethod, err), strings.ToValidUTF8(OneLine(err), "?"))
		}
		observe(failure.Code())
		slog.LogAttrs(ctx, slog.LevelWarn, "call failed", append(fields, slog.String("code", failure.Code().String()), slog.String("error", failure.Message()))...)
		return nil, failure.Err()
	}
}

// levelOf keeps the calls that are polled out of the ordinary log.
func levelOf(method string) slog.Level {
	if method == "Probe" || strings.Contains(method, "Get") || strings.Contains(method, "List") {
		return slog.LevelDebug
	}
	return slog.LevelInfo
}

// OneLine prints an error, which may be several joined, on one line.
func OneLine(err error) string { return strings.ReplaceAll(err.Error(), "\n", "; ") }
